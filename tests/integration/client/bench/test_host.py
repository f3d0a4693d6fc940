"""GPU facts, from a stand-in for the driver's answers."""

import time
from types import SimpleNamespace

import pynvml
import pytest

from tests.support.bench.commands import bench


def unsupported(_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


@pytest.mark.parametrize("metered", [True, False])
def test_power_is_recorded_where_the_gpu_can_tell(serve, monkeypatch, metered):
    meters = {
        "DeviceGetMemoryInfo": lambda _: SimpleNamespace(total=96 << 30),
        "DeviceGetEnforcedPowerLimit": lambda _: 450_000,
        "DeviceGetTotalEnergyConsumption": lambda gpu: time.monotonic() * gpu * 200_000,
    }
    answers = {
        "Init": lambda: None,
        "SystemGetDriverVersion": lambda: "610.57",
        "DeviceGetCount": lambda: 2,
        "DeviceGetHandleByIndex": lambda index: index + 1,
        "DeviceGetName": lambda gpu: f"card {gpu}",
        "DeviceGetMaxPcieLinkGeneration": unsupported,
        "DeviceGetCurrPcieLinkWidth": unsupported,
    } | (meters if metered else dict.fromkeys(meters, unsupported))
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)
    done = bench(serve().url, "coding --repeats 1 --max-tokens 150")
    gpu, watts = done.json["server"]["host"]["gpus"][1], done.samples[0].get("gpu_power_w")
    assert (gpu["name"], gpu["power_limit_w"]) == ("card 2", 450 if metered else None)
    assert watts == (pytest.approx([200, 400], rel=0.25) if metered else None)

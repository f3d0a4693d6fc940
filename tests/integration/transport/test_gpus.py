"""`pytest -m multi_gpu`: for owners of several GPUs."""

from dataclasses import replace

import pytest
import torch

from tests.support.transport.programs import need
from tests.support.transport.scenarios import SCENARIOS
from tests.support.transport.targets import SIZES, verdicts
from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.transport import AllReduceSettings
from vllm_ds4_overlay.transport.cpu_backend import CpuBackend
from vllm_ds4_overlay.transport.tools.report import as_text
from vllm_ds4_overlay.transport.tools.soak import soak

GPUS = min(16, torch.cuda.device_count())


def on_several_gpus(test):
    too_few = pytest.mark.skipif(GPUS < 2, reason=f"needs at least 2 GPUs; found {GPUS}")
    return pytest.mark.multi_gpu(too_few(test))


@on_several_gpus
@pytest.mark.parametrize("single_channel", [False, True])
def test_the_full_soak(owners_settings, single_channel):
    settings = replace(owners_settings, single_channel=single_channel)
    report = soak(GPUS, "gpus", settings, rounds=16, seed=0, timeout=1800)
    print(as_text({"ranks": GPUS, "arrangement": "GPUs", **report}))
    assert report["passed"]


@on_several_gpus
@pytest.mark.parametrize("name", ["decode", "killed-peer", "frozen-peer"])
def test_scenario_under_expandable_segments(owners_settings, monkeypatch, name):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    print(SCENARIOS[name]("gpus", GPUS, owners_settings))


@need("g++")
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("decode", "-shot to 64 KiB"),
        ("killed-peer", "rank 1 has exited"),
        ("frozen-peer", "rank 1 sent nothing"),
        ("among-cpus", "passed"),
    ],
)
def test_the_scenarios_hold_on_cpus(name, words):
    assert words in SCENARIOS[name](
        "cpu", 3, AllReduceSettings(max_size=65536, selftest_timeout=100)
    )


@need("g++")
def test_cpu_ranks_that_count_on_during_a_replay_would_fail_beside_a_graph():
    with pytest.raises(Ds4Error, match=r"call 14 failed .* order of calls"):
        SCENARIOS["among-cpus"]("cpu", 3, AllReduceSettings(), cpu_backend=CpuBackend)


def test_a_target_is_met_only_by_the_best_route_at_every_size():
    def run(ranks, times, sizes=SIZES, notes=()):
        rows = [{"bytes": size, "microseconds": times(size)} for size in sizes]
        return {"ranks": ranks, "sizes": rows, "notes": notes}

    ours = {"push one-shot": 9, "push two-shot": 3}
    runs = [
        run(3, lambda _: ours | {"NCCL": 9}),
        run(5, lambda size: ours | {"NCCL": 8.9 if size == SIZES[-1] else 30}),
        run(7, lambda _: ours | {"NCCL": 30}, SIZES[:-1]),
        run(2, lambda _: ours | {"NCCL": 1, "FlashInfer": 3}),
        run(4, lambda _: ours, notes=["no FlashInfer: no nvcc"]),
    ]
    found, lines = zip(*verdicts(runs, "NCCL"), *verdicts(runs, "FlashInfer"), strict=True)
    assert found == ("met", "missed", "not run", "met", "not run", "not run")
    assert lines[1].endswith("2.97 at 256 KiB") and lines[4].endswith("no nvcc")

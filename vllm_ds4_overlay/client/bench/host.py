"""GPU and power facts, which mean something only on the server's own host."""

import contextlib
import platform
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import psutil
import pynvml

_CLOCK_TICK_S = 0.011


def runs_here(process_started: float | None) -> bool:
    """Whether the process that reports this start time is one of this machine's.

    The address cannot tell: `localhost` is often a tunnel to the server.
    """
    return process_started is not None and any(
        abs((process.info["create_time"] or 0) - process_started) < _CLOCK_TICK_S
        for process in psutil.process_iter(["create_time"])
    )


def _ask(question: Callable[..., Any], *arguments: Any) -> Any:
    """Calls NVML. None where a GPU cannot say, as a DGX Spark cannot for its memory and power."""
    with contextlib.suppress(pynvml.NVMLError):
        return question(*arguments)
    return None


@dataclass(frozen=True)
class LocalGpus:
    gpus: list[Any]  # NVML handles

    @classmethod
    def this(cls) -> Self:
        _ask(pynvml.nvmlInit)
        count = _ask(pynvml.nvmlDeviceGetCount) or 0
        handles = [_ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)]
        return cls([handle for handle in handles if handle is not None])

    def facts(self) -> dict[str, Any]:
        return {
            "system": platform.platform(),
            "cpus": psutil.cpu_count(),
            "driver": _ask(pynvml.nvmlSystemGetDriverVersion),
            "gpus": [_describe(gpu) for gpu in self.gpus],
        }

    def energy_j(self) -> list[float]:
        """Each GPU's energy counter; empty unless all have one."""
        counters = [_ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, gpu) for gpu in self.gpus]
        return [] if None in counters else [millijoules / 1000 for millijoules in counters]


def _describe(gpu: Any) -> dict[str, Any]:
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, gpu)
    milliwatts = _ask(pynvml.nvmlDeviceGetEnforcedPowerLimit, gpu)
    return {
        "name": _ask(pynvml.nvmlDeviceGetName, gpu),
        "memory_bytes": memory and memory.total,
        "power_limit_w": milliwatts and milliwatts / 1000,
        "pcie_generation": _ask(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, gpu),
        "pcie_width": _ask(pynvml.nvmlDeviceGetCurrPcieLinkWidth, gpu),
    }

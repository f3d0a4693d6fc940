"""This host's GPUs, from nvidia-smi: unlike a call to NVML, it can be ended if it hangs."""

import csv
import os
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from vllm_ds4_overlay.base.errors import BadInputError, Ds4Error
from vllm_ds4_overlay.base.units import MIB
from vllm_ds4_overlay.hardware.backends import is_ampere_or_ada
from vllm_ds4_overlay.hardware.cards import DRIVER_BYTES, Capability, dotted

_PATIENCE_S = 20
_QUERY = "index,uuid,name,pci.bus_id,compute_cap,driver_version,memory.total,memory.used"


@dataclass(frozen=True)
class Gpu:
    index: str  # in PCI order
    uuid: str
    name: str
    bus: str  # as sysfs spells it
    capability: str
    driver: str
    total_bytes: int | None  # None where the GPU shares the host's memory, as on DGX Spark
    used_bytes: int | None

    @property
    def chip(self) -> Capability | None:
        major, _, minor = self.capability.partition(".")
        return (int(major), int(minor)) if major.isdigit() and minor.isdigit() else None

    @property
    def cuda_bytes(self) -> int:
        """The memory that CUDA would report."""
        if self.total_bytes is None:
            return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return self.total_bytes - DRIVER_BYTES

    def numa_node(self, root: Path = Path("/")) -> int | None:
        try:  # -1 on a host with one node
            return max(0, int((root / "sys/bus/pci/devices" / self.bus / "numa_node").read_text()))
        except (OSError, ValueError):
            return None


def nvidia_smi(*arguments: str, env: Mapping[str, str] | None = None) -> str:
    command = ["nvidia-smi", *arguments]
    try:
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=_PATIENCE_S)
    except FileNotFoundError:
        raise Ds4Error("there is no nvidia-smi") from None
    except OSError as error:
        raise Ds4Error(f"cannot run nvidia-smi: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise Ds4Error(f"nvidia-smi did not answer within {_PATIENCE_S} s") from None
    if done.returncode:
        raise Ds4Error(f"nvidia-smi says: {' '.join((done.stdout + done.stderr).split())[:200]}")
    return done.stdout


def _list_gpus() -> list[Gpu]:
    lines = nvidia_smi(f"--query-gpu={_QUERY}", "--format=csv,noheader,nounits").splitlines()
    rows = [row for row in csv.reader(lines, skipinitialspace=True) if len(row) == 8]
    return [
        Gpu(index, uuid, name, bus.lower()[-12:], capability, driver, _bytes(total), _bytes(used))
        for index, uuid, name, bus, capability, driver, total, used in rows
    ]


def visible_gpus(env: Mapping[str, str]) -> list[Gpu]:
    """The GPUs that CUDA_VISIBLE_DEVICES selects. Its list ends at the first that is not there."""
    gpus, chosen = _list_gpus(), []
    if (listed := env.get("CUDA_VISIBLE_DEVICES")) is None:
        return gpus
    for name in listed.split(","):
        found = [gpu for gpu in gpus if name == gpu.index or (name and gpu.uuid.startswith(name))]
        if not found:
            break
        chosen.append(found[0])
    return chosen


def check_serve_together(gpus: Iterable[Gpu]) -> None:
    check_alike({gpu.index: (gpu.name, gpu.chip) for gpu in gpus if gpu.chip})


def check_alike(gpus: Mapping[str, tuple[str, Capability]]) -> None:
    """Refuses GPUs, each a name and a chip by nvidia-smi's number, that cannot serve together.

    vLLM and CuTe DSL choose every rank's kernels by the first visible GPU. Ampere and Ada run an
    older chip's kernels, but from Hopper on, kernels are built for one chip alone.
    """
    chips = [chip for _, chip in gpus.values()]
    if len(set(chips)) < 2:
        return
    if not all(map(is_ampere_or_ada, chips)):
        fix = "List only GPUs of one chip"
    elif chips[0] != min(chips):
        fix = f"Put the oldest, GPU {list(gpus)[chips.index(min(chips))]}, first"
    else:
        return
    numbers = defaultdict(list)
    for number, kind in gpus.items():
        numbers[kind].append(number)
    kinds = " and ".join(
        f"GPU {','.join(alike)} ({name}, compute {dotted(chip)})"
        for (name, chip), alike in numbers.items()
    )
    raise BadInputError(
        f"{kinds} are unlike chips, and vLLM gives every GPU the first one's kernels. "
        f"{fix} in CUDA_VISIBLE_DEVICES, or in a profile's GPUS."
    )


def _bytes(mebibytes: str) -> int | None:
    return int(mebibytes) * MIB if mebibytes.isdigit() else None

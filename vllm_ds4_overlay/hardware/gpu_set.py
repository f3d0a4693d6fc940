"""The GPUs that `plan` is asked about: named, given by size, or this host's own."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.base.units import GIB, format_bytes
from vllm_ds4_overlay.hardware.cards import USUAL_CHIP, Capability, Card
from vllm_ds4_overlay.hardware.gpus import check_serve_together, visible_gpus

SHARE_BESIDE_THE_HOST = 0.8  # of memory that a GPU shares with the system, as a DGX Spark does
_SMALLEST_BYTES = 10 * GIB  # a card under this is taken to be the display's


@dataclass(frozen=True)
class GpuSet:
    names: tuple[str, ...] = ()  # one for all GPUs, or one for each
    sizes: tuple[int, ...] = ()  # as CUDA reports them
    known_chip: Capability | None = None  # None where only the memory was given
    integrated: bool = False
    indices: tuple[str, ...] = ()  # of this host's GPUs, as nvidia-smi numbers them
    left_out: tuple[str, ...] = ()

    @property
    def chip(self) -> Capability:
        return self.known_chip or USUAL_CHIP

    @classmethod
    def named(cls, card: Card | None, sizes: tuple[int, ...]) -> "GpuSet":
        if card is None:
            return cls(tuple(map(format_bytes, sizes)), sizes)
        return cls((card.name,), sizes or (card.memory_bytes,), card.capability, card.integrated)

    @classmethod
    def of_this_host(cls, count: int | None, runs_on: Callable[[Capability], bool]) -> "GpuSet":
        """Its first `count` usable GPUs, the oldest chip first, or more like that if too few."""
        visible = []
        with suppress(Ds4Error):
            visible = visible_gpus(os.environ)
        if not visible:
            return cls()
        usable = [
            gpu
            for gpu in visible
            if runs_on(gpu.chip or USUAL_CHIP) and gpu.cuda_bytes >= _SMALLEST_BYTES
        ] or visible
        present = sorted(usable[:count], key=lambda gpu: gpu.chip or USUAL_CHIP)
        check_serve_together(present)
        gpus = present + present[:1] * ((count or 0) - len(present))
        return cls(
            tuple(gpu.name for gpu in gpus),
            tuple(gpu.cuda_bytes for gpu in gpus),
            gpus[0].chip,
            gpus[0].total_bytes is None,
            tuple(gpu.index for gpu in gpus) if gpus == present else (),
            tuple(f"GPU {gpu.index} ({gpu.name})" for gpu in visible if gpu not in usable),
        )

    def describe(self, count: int) -> str:
        kinds = Counter(self.names * (count // len(self.names)))
        return " and ".join(f"{number} x {name}" for name, number in kinds.items())

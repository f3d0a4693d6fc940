"""Chooses the layout of the routed experts that suits the ranks' MoE backends."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.hardware.backends import UNIVERSAL_ALIGNMENT, MoeBackend


class Layout(StrEnum):
    AUTO = "auto"
    ROTATED = "rotated"
    PADDED = "padded"


@dataclass(frozen=True)
class ExpertLayout:
    rotated: bool = False
    alignment: int = UNIVERSAL_ALIGNMENT
    why: str = ""

    def __str__(self) -> str:
        return "rotated" if self.rotated else "padded"


def choose_layout(
    requested: Layout, backends: Sequence[MoeBackend], *, autotune: bool
) -> ExpertLayout:
    """One layout for ranks that may differ in their cards, and so in their backends."""
    decider = next((b for b in backends if not b.unequal_widths), backends[0])
    layout, why = requested, "DS4_LAYOUT says so"
    if requested is Layout.AUTO:
        layout = Layout.ROTATED if decider.unequal_widths else Layout.PADDED
        why = f"{decider.name} {decider.why}"
    if layout is Layout.PADDED:
        return ExpertLayout(False, math.lcm(*(b.alignment for b in backends)), why)
    for backend in backends:
        if backend.flashinfer and autotune:
            raise BadInputError(
                f"DS4_LAYOUT=rotated cannot be used with {backend.name}, which {backend.why}. "
                "Use DS4_LAYOUT=padded, or add --no-enable-flashinfer-autotune."
            )
    return ExpertLayout(True, UNIVERSAL_ALIGNMENT, why)

"""Which routed-expert layout suits which MoE backend."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from vllm_ds4_overlay.errors import BadInputError

# Every backend stores this width without padding of its own.
UNIVERSAL_ALIGNMENT = 128


class Layout(StrEnum):
    AUTO = "auto"
    ROTATED = "rotated"
    PADDED = "padded"


@dataclass(frozen=True)
class Backend:
    name: str
    alignment: int  # the multiple of width that it really stores
    preferred: Layout
    why: str
    # FlashInfer's kernels tune in lockstep across ranks, and place a rank's experts at
    # rank x local count.
    flashinfer: bool = False


_OWN_SHAPES = "reads each layer's own shapes"
_LOCKSTEP = "tunes in lockstep, which needs equal widths"

# Keyed by the start of a backend's name in vLLM; the first match wins.
_BACKENDS = {
    # b12x accepts multiples of 32, and then crashes in small batches at a width such as 704: A16
    # outgrows its workspace, and A8 needs launchers that vLLM does not prepare.
    "B12X_MXFP4_BF16": Backend("b12x A16", 128, Layout.ROTATED, _OWN_SHAPES),
    "B12X": Backend("b12x A8", 128, Layout.ROTATED, _OWN_SHAPES),
    "DEEPGEMM": Backend("DeepGEMM", 128, Layout.ROTATED, _OWN_SHAPES),
    "HUMMING": Backend("Humming", 128, Layout.ROTATED, _OWN_SHAPES),
    "MARLIN": Backend("Marlin", 128, Layout.ROTATED, _OWN_SHAPES),
    "TRITON": Backend("Triton", 64, Layout.ROTATED, _OWN_SHAPES),
    "FLASHINFER_TRTLLM": Backend("TRT-LLM", 128, Layout.PADDED, _LOCKSTEP, flashinfer=True),
    "FLASHINFER_CUTLASS": Backend(
        "FlashInfer CUTLASS", 128, Layout.PADDED, _LOCKSTEP, flashinfer=True
    ),
    "FLASHINFER_CUTEDSL": Backend(
        "FlashInfer CuTe DSL", 128, Layout.PADDED, _LOCKSTEP, flashinfer=True
    ),
}


def find_backend(vllm_name: str) -> Backend:
    """Look a backend up by its `--moe-backend` value, or by its name in vLLM's kernel oracle."""
    key = vllm_name.upper().replace("DEEP_GEMM", "DEEPGEMM")
    unknown = Backend(
        vllm_name, UNIVERSAL_ALIGNMENT, Layout.PADDED, "is not known to take unequal widths"
    )
    return next((b for start, b in _BACKENDS.items() if key.startswith(start)), unknown)


@dataclass(frozen=True)
class ExpertLayout:
    rotated: bool = False
    alignment: int = UNIVERSAL_ALIGNMENT
    why: str = ""

    def __str__(self) -> str:
        return "rotated" if self.rotated else "padded"


def choose_layout(
    requested: Layout, backends: Sequence[Backend], *, autotune: bool
) -> ExpertLayout:
    """One layout for ranks that may differ in their cards, and so in their backends."""
    decider = next((b for b in backends if b.preferred is Layout.PADDED), backends[0])
    layout, why = requested, "DS4_LAYOUT says so"
    if requested is Layout.AUTO:
        layout, why = decider.preferred, f"{decider.name} {decider.why}"
    if layout is Layout.PADDED:
        return ExpertLayout(False, math.lcm(*(b.alignment for b in backends)), why)
    for backend in backends:
        if backend.flashinfer and autotune:
            raise BadInputError(
                f"DS4_LAYOUT=rotated cannot be used with {backend.name}, which {backend.why}. "
                "Use DS4_LAYOUT=padded, or add --no-enable-flashinfer-autotune."
            )
    return ExpertLayout(True, UNIVERSAL_ALIGNMENT, why)

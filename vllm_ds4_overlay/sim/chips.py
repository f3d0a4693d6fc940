"""The simulated chips, and the rules of their real kernels for the sizes that a plan changes.

These are stated here apart from the plan's own table, so that the simulator can catch it out.
"""

import os
from dataclasses import dataclass

from vllm_ds4_overlay.errors import BadInputError, Ds4Error
from vllm_ds4_overlay.sim import VARIABLE


@dataclass(frozen=True)
class Chip:
    capability: tuple[int, int]
    default_moe_backend: str  # what vLLM picks there for MXFP4 experts
    lacks: tuple[str, ...]  # MoE backends that do not run on it


CHIPS = {
    "sm90": Chip((9, 0), "humming", ("b12x", "flashinfer_trtllm")),
    "sm120": Chip((12, 0), "deep_gemm", ("flashinfer_trtllm",)),
}
FLASHMLA_HEADS = (64, 128)
FLASHINFER_HEADS = (8, 16, 32, 64, 128)
_WIDTH_MULTIPLES = {"B12X": 32, "EMULATION": 32, "HUMMING": 64, "TRITON": 64}  # otherwise 128


class KernelRuleError(Ds4Error):
    """A GPU kernel would refuse this call."""


def current_chip() -> Chip:
    name = os.environ.get(VARIABLE, "")
    if (chip := CHIPS.get(name.strip().lower())) is None:
        raise BadInputError(f"{VARIABLE} is {name!r}; use one of {', '.join(CHIPS)}")
    return chip


def check_heads(kernel: str, heads: int, legal: tuple[int, ...]) -> None:
    if heads not in legal:
        raise KernelRuleError(f"{kernel} takes {legal} heads, not {heads}")


def check_experts(backend: str, width: int, expert_parallel: bool) -> None:
    multiple = _WIDTH_MULTIPLES.get(backend.partition("_")[0], 128)
    if width == 0 or width % multiple:
        raise KernelRuleError(f"{backend} takes widths in multiples of {multiple}, not {width}")
    if expert_parallel and backend.startswith("B12X"):
        raise KernelRuleError(f"{backend} does not support expert parallelism")

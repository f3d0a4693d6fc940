"""The simulated chips, and the rules of their real kernels for the sizes that a plan changes.

These are stated here apart from the plan's own table, so that the simulator can catch it out.
"""

from dataclasses import dataclass

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.reference.rules import KernelRuleError


@dataclass(frozen=True)
class Chip:
    capability: tuple[int, int]
    default_moe_backend: str  # what vLLM picks there for MXFP4 experts
    lacks: tuple[str, ...]  # MoE backends that do not run on it


CHIPS = {
    "sm86": Chip((8, 6), "marlin", ("b12x", "deep_gemm", "flashinfer")),
    "sm90": Chip((9, 0), "humming", ("b12x", "flashinfer_b12x", "flashinfer_trtllm")),
    "sm120": Chip((12, 0), "deep_gemm", ("flashinfer_trtllm",)),
}
_WIDTH_MULTIPLES = {"B12X": 32, "EMULATION": 32, "HUMMING": 64, "TRITON": 64}  # otherwise 128
# Each of these has a block-FP8 kernel of its own, which does not split `wo_a` into its groups as
# DeepGEMM's does. vLLM gives `wo_a` to DeepGEMM's einsum whichever kernel prepared it.
UNGROUPED_LINEAR_BACKENDS = (
    *("b12x", "cutlass", "flashinfer_trtllm", "humming", "marlin", "torch", "triton"),
)


def current_chip() -> Chip:
    name = Variable.SIM.text()
    if (chip := CHIPS.get(name.lower())) is None:
        raise BadInputError(f"{Variable.SIM} is {name!r}; use one of {', '.join(CHIPS)}")
    return chip


def check_experts(backend: str, width: int, expert_parallel: bool) -> None:
    multiple = _WIDTH_MULTIPLES.get(backend.partition("_")[0], 128)
    if width == 0 or width % multiple:
        raise KernelRuleError(f"{backend} takes widths in multiples of {multiple}, not {width}")
    if backend == "B12X_MXFP4_BF16" and width % 128 and width > 256:
        # Such weights keep their stored layout, in which up to 8 tokens need the width rounded up
        # to 256. Only a kernel that stops at a width of 256 has that much workspace planned for it.
        raise KernelRuleError(
            f"{backend} overflows its workspace in small batches at a width of {width}; "
            "above 256 it takes multiples of 128"
        )
    if backend == "B12X_MXFP4_MXFP8" and width % 128 == 64:
        raise KernelRuleError(
            f"{backend} stores a width of {width} in its compact layout, for whose small batches "
            "vLLM prepares no launchers"
        )
    if backend == "FLASHINFER_B12X":
        raise KernelRuleError(f"{backend} does not apply the model's SwiGLU limit")
    if expert_parallel and backend.startswith("B12X"):
        raise KernelRuleError(f"{backend} does not support expert parallelism")

"""The write-up's BACKEND values, in vLLM 0.36's terms."""

from dataclasses import dataclass

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.hardware.backends import AUTO_BACKEND, B12X_A16, MOE_BACKENDS

FORCE_A16 = "VLLM_B12X_MOE_FP4_FORCE_A16"
_SPARSE_MLA = "FLASHINFER_MLA_SPARSE_DSV4"


@dataclass(frozen=True)
class Kernels:
    moe: str | None = None
    attention: str | None = None
    a16: bool = False  # b12x with 16-bit activations


# The linear layers stay on DeepGEMM. vLLM always multiplies `wo_a` with DeepGEMM's einsum, and
# no other linear backend prepares the weight for that.
KERNELS = {
    "b12x-a16": Kernels("b12x", a16=True),
    "b12x-a8": Kernels("b12x"),
    "b12x-a8-dglin": Kernels("b12x"),
    "lucifer-default": Kernels(attention=_SPARSE_MLA),
    "lucifer-cutlass": Kernels("flashinfer_cutlass", attention=_SPARSE_MLA),
}


def planned_backend(moe: str | None, a16: bool = False) -> str:
    """The name by which the plan knows a MoE backend."""
    if moe == "b12x" and a16:
        return B12X_A16
    return moe or AUTO_BACKEND


def read_backend(text: str) -> str:
    """Reads a BACKEND or --moe-backend value as the name that the plan knows it by."""
    name = text.strip().lower().replace("-", "_").replace("deepgemm", "deep_gemm")
    if kernels := KERNELS.get(name.replace("_", "-")):
        return planned_backend(kernels.moe, kernels.a16)
    if name not in MOE_BACKENDS:
        raise BadInputError(
            f"{text!r} is not a MoE backend; use one of {', '.join([*KERNELS, *MOE_BACKENDS])}"
        )
    return planned_backend(name)

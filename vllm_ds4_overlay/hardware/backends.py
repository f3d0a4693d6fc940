"""vLLM's MoE, linear and attention backends: what each can do, and the chips that run it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.values import is_on_for_vllm
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.hardware.cards import Capability, dotted

type Majors = tuple[int, ...] | None  # major compute capabilities; None for every chip

UNIVERSAL_ALIGNMENT = 128  # every backend stores this width without padding of its own
AUTO_BACKEND = "auto"  # what vLLM picks for the chip
B12X, DEEP_GEMM, HUMMING, MARLIN = "b12x", "deep_gemm", "humming", "marlin"
FLASHINFER_CUTLASS, FLASHINFER_TRTLLM = "flashinfer_cutlass", "flashinfer_trtllm"
B12X_A16 = "B12X_MXFP4_BF16"  # b12x with 16-bit activations, which no flag names
FORCE_A16 = "VLLM_B12X_MOE_FP4_FORCE_A16"  # the variable that asks for it


@dataclass(frozen=True)
class MoeBackend:
    name: str  # for messages
    chips: Majors = None
    # Where MXFP4 experts run on fewer chips. If they run on none, vLLM's parser still takes the
    # backend, and then its ranks die while they build the model.
    mxfp4_chips: Majors = None
    alignment: int = UNIVERSAL_ALIGNMENT  # the multiple of width that it really stores
    unequal_widths: bool = False  # whether ranks may differ in a layer
    # FlashInfer's kernels tune in lockstep across ranks, and place a rank's experts at
    # rank x local count.
    flashinfer: bool = False
    expert_parallel: bool | None = None  # True if it needs that, and False if it has none
    even_experts: bool = False  # whether it needs as many experts on every rank

    @property
    def why(self) -> str:
        """Why it does or does not take unequal widths."""
        if self.flashinfer:
            return "tunes in lockstep, which needs equal widths"
        if self.unequal_widths:
            return "reads each layer's own shapes"
        return "is not known to take unequal widths"

    def runs_on(self, chip: Capability, mxfp4: bool = False) -> bool:
        return _is_among(chip, (mxfp4 and self.mxfp4_chips) or self.chips)


_FROM_HOPPER, _BLACKWELL = (9, 10, 12), (10, 12)
# By --moe-backend's values for NVIDIA GPUs.
_MOE = {
    # b12x accepts multiples of 32, and then crashes in small batches at a width such as 704: A16
    # outgrows its workspace, and A8 needs launchers that vLLM does not prepare.
    B12X_A16.lower(): MoeBackend("b12x A16", (12,), unequal_widths=True, expert_parallel=False),
    B12X: MoeBackend("b12x A8", (12,), unequal_widths=True, expert_parallel=False),
    DEEP_GEMM: MoeBackend("DeepGEMM", _FROM_HOPPER, _BLACKWELL, unequal_widths=True),
    MARLIN: MoeBackend("Marlin", unequal_widths=True),
    HUMMING: MoeBackend("Humming", unequal_widths=True),
    "cutlass": MoeBackend("CUTLASS", _FROM_HOPPER, _BLACKWELL),
    "emulation": MoeBackend("emulation"),
    "triton": MoeBackend("Triton", None, _FROM_HOPPER, alignment=64, unequal_widths=True),
    "triton_unfused": MoeBackend("Triton", None, _FROM_HOPPER, alignment=64, unequal_widths=True),
    "batched_triton": MoeBackend("batched Triton", mxfp4_chips=()),
    "deep_gemm_mega_moe": MoeBackend(
        "DeepGEMM", (9, 10), unequal_widths=True, expert_parallel=True, even_experts=True
    ),
    "hpc": MoeBackend("HPC", (9,), mxfp4_chips=()),
    FLASHINFER_CUTLASS: MoeBackend("FlashInfer CUTLASS", _FROM_HOPPER, flashinfer=True),
    FLASHINFER_TRTLLM: MoeBackend("TRT-LLM", (10,), flashinfer=True),
    "flashinfer_cutedsl": MoeBackend("FlashInfer CuTe DSL", (9, 10), (), flashinfer=True),
    "flashinfer_b12x": MoeBackend("FlashInfer b12x", (12,), (), expert_parallel=False),
    "flashinfer_moe_ep_cutedsl": MoeBackend("FlashInfer MoE-EP", (9, 10), even_experts=True),
    "flashinfer_moe_ep_mega_deep_gemm": MoeBackend("FlashInfer MoE-EP", (10,), even_experts=True),
}
MOE_BACKENDS = (AUTO_BACKEND, *(name for name in _MOE if name != B12X_A16.lower()))
_DEFAULT_FOR_MXFP4 = {9: HUMMING, 10: FLASHINFER_TRTLLM, 12: DEEP_GEMM}  # elsewhere, Marlin

WO_A_NEEDS_DEEP_GEMM = "from Hopper on, V4's wo_a projection runs only on DeepGEMM"
# Each has a block-FP8 kernel of its own, which leaves `wo_a` flat. vLLM gives the layers of any
# other backend to DeepGEMM, and FlashInfer's CUTLASS kernel has DeepGEMM prepare its weights.
LINEAR_WITHOUT_WO_A = (B12X, "cutlass", FLASHINFER_TRTLLM, HUMMING, MARLIN, "torch", "triton")
_LINEAR_CHIPS = {FLASHINFER_CUTLASS: (9,), DEEP_GEMM: _FROM_HOPPER}

FLASHINFER_ATTENTION = "FLASHINFER_MLA_SPARSE_DSV4"
# The families of sparse attention, in vLLM's order of choice. The last is this package's.
_ATTENTION_FAMILIES = {"FLASHMLA": (9, 10), "FLASHINFER": _BLACKWELL, "AMPERE": (8,)}
_NARROWER_ATTENTION = {"FLASHMLA_MEGA_ATTN_DSV41": (10,)}  # than its family


@dataclass(frozen=True)
class Kernels:
    moe: str | None = None
    attention: str | None = None
    a16: bool = False  # b12x with 16-bit activations


# A profile's BACKEND values. The linear layers stay on DeepGEMM: vLLM always multiplies `wo_a`
# with DeepGEMM's einsum, and no other linear backend prepares the weight for that.
KERNELS = {
    "b12x-a16": Kernels(B12X, a16=True),
    "b12x-a8": Kernels(B12X),
    "b12x-a8-dglin": Kernels(B12X),
    "lucifer-default": Kernels(attention=FLASHINFER_ATTENTION),
    "lucifer-cutlass": Kernels(FLASHINFER_CUTLASS, FLASHINFER_ATTENTION),
}


def find_backend(vllm_name: str) -> MoeBackend:
    """Looks a backend up by its `--moe-backend` value, or by its name in vLLM's kernel oracle."""
    starts = list(filter(_as_flag(vllm_name).startswith, _MOE))
    return _MOE[max(starts, key=len)] if starts else MoeBackend(vllm_name)


def read_backend(text: str) -> str:
    """Reads a BACKEND or --moe-backend value as the name that the plan knows it by."""
    name = _as_flag(text)
    if kernels := KERNELS.get(name.replace("_", "-")):
        return planned_backend(kernels.moe, kernels.a16)
    if name not in MOE_BACKENDS:
        raise BadInputError(
            f"{text!r} is not a MoE backend; use one of {', '.join([*KERNELS, *MOE_BACKENDS])}"
        )
    return name


def planned_backend(moe: str | None, a16: bool) -> str:
    """The name by which the plan knows a MoE backend."""
    return B12X_A16 if moe == B12X and a16 else moe or AUTO_BACKEND


def moe_backend_on(chip: Capability, asked: str | None = None) -> str:
    """The backend that was asked for, or else the one that vLLM picks for MXFP4 experts."""
    return asked if asked and asked != AUTO_BACKEND else _DEFAULT_FOR_MXFP4.get(chip[0], MARLIN)


def check_takes_mxfp4(backend: str, advice: str = "") -> None:
    if find_backend(backend).mxfp4_chips == ():
        raise BadInputError(
            f"vLLM 0.36 has no {backend} kernel for this checkpoint's MXFP4 experts; "
            f"use {B12X} or auto{advice}"
        )


def check_runs_on(chip: Capability, backend: str, mxfp4: bool, advice: str = "") -> None:
    if not find_backend(backend).runs_on(chip, mxfp4):
        raise BadInputError(
            f"the MoE backend {B12X if backend == B12X_A16 else backend} has no kernel for this "
            f"checkpoint's experts on compute {dotted(chip)}; use auto{advice}"
        )


def linear_runs_on(backend: str, chip: Capability) -> bool:
    return _is_among(chip, _LINEAR_CHIPS.get(backend))


def deep_gemm_off(env: Mapping[str, str], chips: Collection[Capability]) -> dict[str, str]:
    """The switches that are set so that DeepGEMM is off on one of these chips, or on every chip."""
    names = ["VLLM_USE_DEEP_GEMM"]
    if any(major >= 10 for major, _ in chips):  # Blackwell's kernels take only E8M0 scales
        names.append("VLLM_USE_DEEP_GEMM_E8M0")
    return {name: env[name] for name in names if not is_on_for_vllm(env.get(name, "1"))}


def attention_runs_on(backend: str, chip: Capability) -> bool:
    family = _ATTENTION_FAMILIES.get(backend.partition("_")[0])
    return _is_among(chip, _NARROWER_ATTENTION.get(backend, family))


def attention_on(chip: Capability) -> list[str]:
    """The families of sparse attention that run on a chip, with vLLM's default first."""
    return [family for family, majors in _ATTENTION_FAMILIES.items() if chip[0] in majors]


def takes_ampere_path(chip: Capability, env: Mapping[str, str]) -> bool:
    """On Ampere and Ada, and on any newer chip with DS4_AMPERE=1."""
    return is_ampere_or_ada(chip) or bool(Variable.AMPERE.switch(env))


@cache
def is_ampere_or_ada(chip: Capability) -> bool:
    return "AMPERE" in attention_on(chip)


def _is_among(chip: Capability, majors: Majors) -> bool:
    return majors is None or chip[0] in majors


def _as_flag(name: str) -> str:
    return name.strip().lower().replace("-", "_").replace("deepgemm", DEEP_GEMM)

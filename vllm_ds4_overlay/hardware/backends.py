"""vLLM's MoE and attention backends: the chips that run them, and the widths that they store."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.hardware.cards import Capability, dotted

AUTO_BACKEND = "auto"  # what vLLM picks for the chip
B12X_A16 = "B12X_MXFP4_BF16"  # b12x with 16-bit activations, which no flag names
UNIVERSAL_ALIGNMENT = 128  # every backend stores this width without padding of its own
# vLLM's --moe-backend values for NVIDIA GPUs.
MOE_BACKENDS = (
    *("auto", "b12x", "deep_gemm", "marlin", "humming", "cutlass", "emulation"),
    *("triton", "triton_unfused", "batched_triton", "deep_gemm_mega_moe", "hpc"),
    *("flashinfer_cutlass", "flashinfer_trtllm", "flashinfer_cutedsl", "flashinfer_b12x"),
    *("flashinfer_moe_ep_cutedsl", "flashinfer_moe_ep_mega_deep_gemm"),
)
# vLLM's parser takes these, and then its ranks die while they build the model.
_NOT_FOR_MXFP4 = ("flashinfer_b12x", "flashinfer_cutedsl", "batched_triton", "hpc")
# The major compute capabilities of the backends that do not run on every chip.
_MOE_CHIPS = {
    **dict.fromkeys(("b12x", B12X_A16, "flashinfer_b12x"), (12,)),
    **dict.fromkeys(("flashinfer_trtllm", "flashinfer_moe_ep_mega_deep_gemm"), (10,)),
    **dict.fromkeys(("deep_gemm", "flashinfer_cutlass", "cutlass"), (9, 10, 12)),
    **dict.fromkeys(
        ("deep_gemm_mega_moe", "flashinfer_cutedsl", "flashinfer_moe_ep_cutedsl"), (9, 10)
    ),
    "hpc": (9,),
}
_MXFP4_CHIPS = {
    **_MOE_CHIPS,
    **dict.fromkeys(("deep_gemm", "cutlass"), (10, 12)),
    **dict.fromkeys(("triton", "triton_unfused"), (9, 10, 12)),
}
# By major compute capability. Any other chip gets Marlin.
_DEFAULT_FOR_MXFP4 = {9: "humming", 10: "flashinfer_trtllm", 12: "deep_gemm"}
# The major compute capabilities of each family of sparse attention, in vLLM's order of choice.
# The last is this package's.
_ATTENTION_CHIPS = {"FLASHMLA": (9, 10), "FLASHINFER": (10, 12), "AMPERE": (8,)}


@dataclass(frozen=True)
class MoeBackend:
    name: str
    alignment: int = UNIVERSAL_ALIGNMENT  # the multiple of width that it really stores
    unequal_widths: bool = True  # whether ranks may differ in a layer
    why: str = "reads each layer's own shapes"
    # FlashInfer's kernels tune in lockstep across ranks, and place a rank's experts at
    # rank x local count.
    flashinfer: bool = False
    only_on: int | None = None  # a major compute capability

    def runs_on(self, chip: Capability) -> bool:
        return self.only_on in (None, chip[0])


def _flashinfer(name: str) -> MoeBackend:
    why = "tunes in lockstep, which needs equal widths"
    return MoeBackend(name, unequal_widths=False, why=why, flashinfer=True)


# Keyed by the start of a backend's name in vLLM; the first match wins.
_BACKENDS = {
    # b12x accepts multiples of 32, and then crashes in small batches at a width such as 704: A16
    # outgrows its workspace, and A8 needs launchers that vLLM does not prepare.
    B12X_A16: MoeBackend("b12x A16", only_on=12),
    "B12X": MoeBackend("b12x A8", only_on=12),
    "DEEPGEMM": MoeBackend("DeepGEMM"),
    "HUMMING": MoeBackend("Humming"),
    "MARLIN": MoeBackend("Marlin"),
    "TRITON": MoeBackend("Triton", alignment=64),
    "FLASHINFER_TRTLLM": _flashinfer("TRT-LLM"),
    "FLASHINFER_CUTLASS": _flashinfer("FlashInfer CUTLASS"),
    "FLASHINFER_CUTEDSL": _flashinfer("FlashInfer CuTe DSL"),
}


def find_backend(vllm_name: str) -> MoeBackend:
    """Looks a backend up by its `--moe-backend` value, or by its name in vLLM's kernel oracle."""
    key = vllm_name.upper().replace("DEEP_GEMM", "DEEPGEMM")
    unknown = MoeBackend(vllm_name, unequal_widths=False, why="is not known to take unequal widths")
    return next((b for start, b in _BACKENDS.items() if key.startswith(start)), unknown)


def moe_backend_on(chip: Capability, asked: str | None = None) -> str:
    """The backend that was asked for, or else the one that vLLM picks for MXFP4 experts."""
    return asked if asked and asked != AUTO_BACKEND else _DEFAULT_FOR_MXFP4.get(chip[0], "marlin")


def check_takes_mxfp4(backend: str | None, advice: str = "") -> None:
    if backend in _NOT_FOR_MXFP4:
        raise BadInputError(
            f"vLLM 0.36 has no {backend} kernel for this checkpoint's MXFP4 experts; "
            f"use b12x or auto{advice}"
        )


def check_runs_on(chip: Capability, backend: str, mxfp4: bool, advice: str = "") -> None:
    if chip[0] not in (_MXFP4_CHIPS if mxfp4 else _MOE_CHIPS).get(backend, chip[:1]):
        raise BadInputError(
            f"the MoE backend {'b12x' if backend == B12X_A16 else backend} has no kernel for this "
            f"checkpoint's experts on compute {dotted(chip)}; use auto{advice}"
        )


def takes_ampere_path(chip: Capability, env: Mapping[str, str]) -> bool:
    """On Ampere and Ada, and on any newer chip with DS4_AMPERE=1."""
    return is_ampere_or_ada(chip) or bool(Variable.AMPERE.switch(env))


@cache
def is_ampere_or_ada(chip: Capability) -> bool:
    return "AMPERE" in attention_on(chip)


def attention_on(chip: Capability) -> list[str]:
    """The families of sparse attention that run on a chip, with vLLM's default first."""
    return [family for family, majors in _ATTENTION_CHIPS.items() if chip[0] in majors]

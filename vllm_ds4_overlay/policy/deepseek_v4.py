"""Refuses the options that DeepSeek V4's attention and dense layers cannot take on NVIDIA GPUs."""

from typing import TYPE_CHECKING

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.hardware.cards import dotted

if TYPE_CHECKING:
    from vllm_ds4_overlay.policy.request import LaunchRequest

BLOCK_SIZE = 256
_WO_A_NEEDS_DEEP_GEMM = "from Hopper on, V4's wo_a projection runs only on DeepGEMM"
_FLASHINFER_ATTENTION = "FLASHINFER_MLA_SPARSE_DSV4"
_ATTENTION_BACKENDS = (_FLASHINFER_ATTENTION, "FLASHMLA_SPARSE_DSV4", "FLASHMLA_SPARSE")
_KV_CACHE_DTYPES = ("auto", "fp8", "fp8_e4m3", "fp8_ds_mla")
# Each has a block-FP8 kernel of its own, which leaves `wo_a` flat. vLLM gives the layers of any
# other backend to DeepGEMM, and FlashInfer's CUTLASS kernel has DeepGEMM prepare its weights.
_LINEAR_WITHOUT_WO_A = (
    *("b12x", "cutlass", "flashinfer_trtllm", "humming", "marlin", "torch", "triton"),
)
_CHIPS_OF_LINEAR = {"flashinfer_cutlass": (9,), "deep_gemm": (9, 10, 12)}


def check_request(request: "LaunchRequest") -> None:
    _check_attention(request)
    _check_dense_layers(request)


def _check_attention(request: "LaunchRequest") -> None:
    backend, dtype = request.attention_backend, request.kv_cache_dtype
    if backend not in (None, *_ATTENTION_BACKENDS):
        raise BadInputError(
            f"--attention-backend {backend} does not run DeepSeek V4; drop it, or use "
            f"{' or '.join(_ATTENTION_BACKENDS[:2])}"
        )
    takes_bf16 = backend == _FLASHINFER_ATTENTION and (not request.chip or request.chip[0] == 10)
    if dtype not in _KV_CACHE_DTYPES and not (dtype == "bfloat16" and takes_bf16):
        raise BadInputError(f"vLLM has no --kv-cache-dtype {dtype} for DeepSeek V4; use fp8")
    if request.block_size and request.block_size % BLOCK_SIZE:
        raise BadInputError(
            f"DeepSeek V4's attention reads blocks of {BLOCK_SIZE} tokens; drop --block-size "
            f"{request.block_size}"
        )


def _check_dense_layers(request: "LaunchRequest") -> None:
    if not request.fp8_dense_layers:
        return
    if request.linear_backend in _LINEAR_WITHOUT_WO_A:
        raise BadInputError(
            f"--linear-backend {request.linear_backend} would crash in the first forward pass: "
            f"{_WO_A_NEEDS_DEEP_GEMM}. Drop it; --moe-backend chooses the experts' kernels."
        )
    backend, chip = request.linear_backend, request.chip
    if chip and chip[0] not in _CHIPS_OF_LINEAR.get(backend, chip[:1]):
        raise BadInputError(
            f"--linear-backend {backend} does not run on compute {dotted(chip)}; drop it"
        )
    if request.dtype not in ("auto", "bfloat16"):
        raise BadInputError(
            f"{_WO_A_NEEDS_DEEP_GEMM}, which needs bfloat16; drop --dtype {request.dtype}"
        )

"""Refuses the options that DeepSeek V4's attention and dense layers cannot take on NVIDIA GPUs."""

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.hardware.backends import (
    FLASHINFER_ATTENTION,
    LINEAR_WITHOUT_WO_A,
    WO_A_NEEDS_DEEP_GEMM,
    linear_runs_on,
)
from vllm_ds4_overlay.hardware.cards import dotted
from vllm_ds4_overlay.models.deepseek_v4.model import BLOCK_SIZE
from vllm_ds4_overlay.policy.request import LaunchRequest

_ATTENTION_BACKENDS = (FLASHINFER_ATTENTION, "FLASHMLA_SPARSE_DSV4", "FLASHMLA_SPARSE")
_KV_CACHE_DTYPES = ("auto", "fp8", "fp8_e4m3", "fp8_ds_mla")


def check_kernels(request: LaunchRequest) -> None:
    backend, dtype = request.attention_backend, request.kv_cache_dtype
    if backend not in (None, *_ATTENTION_BACKENDS):
        raise BadInputError(
            f"--attention-backend {backend} does not run DeepSeek V4; drop it, or use "
            f"{' or '.join(_ATTENTION_BACKENDS[:2])}"
        )
    takes_bf16 = backend == FLASHINFER_ATTENTION and (not request.chip or request.chip[0] == 10)
    if dtype not in _KV_CACHE_DTYPES and not (dtype == "bfloat16" and takes_bf16):
        raise BadInputError(f"vLLM has no --kv-cache-dtype {dtype} for DeepSeek V4; use fp8")
    if request.block_size and request.block_size % BLOCK_SIZE:
        raise BadInputError(
            f"DeepSeek V4's attention reads blocks of {BLOCK_SIZE} tokens; drop --block-size "
            f"{request.block_size}"
        )
    if request.fp8_dense_layers:
        _check_dense_layers(request)


def _check_dense_layers(request: LaunchRequest) -> None:
    if request.linear_backend in LINEAR_WITHOUT_WO_A:
        raise BadInputError(
            f"--linear-backend {request.linear_backend} would crash in the first forward pass: "
            f"{WO_A_NEEDS_DEEP_GEMM}. Drop it; --moe-backend chooses the experts' kernels."
        )
    backend, chip = request.linear_backend, request.chip
    if chip and not linear_runs_on(backend, chip):
        raise BadInputError(
            f"--linear-backend {backend} does not run on compute {dotted(chip)}; drop it"
        )
    if request.dtype not in ("auto", "bfloat16"):
        raise BadInputError(
            f"{WO_A_NEEDS_DEEP_GEMM}, which needs bfloat16; drop --dtype {request.dtype}"
        )

"""Block-FP8 matrix products. Activations are not quantized, except on the way into wo_a."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from vllm.model_executor.kernels.linear import _POSSIBLE_FP8_BLOCK_KERNELS, register_linear_kernel
from vllm.platforms import PlatformEnum

from vllm_ds4_overlay.sim.kernels.numerics import FP8_BLOCK, dequantize_fp8

_dequantized = WeakTensorKeyDictionary()
# The base class of block-FP8 kernels, whose name and module vLLM changes between releases.
_BlockKernel: Any = _POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CUDA][-1].__base__


def _dense(weight: Tensor, scales: Tensor) -> Tensor:
    if weight not in _dequantized:
        _dequantized[weight] = dequantize_fp8(weight, scales)
    return _dequantized[weight]


class SimBlockLinear(_BlockKernel):
    apply_input_quant = False

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        return A.float() @ _dense(B, Bs).T


def grouped_einsum(
    equation: str,
    inputs: tuple[Tensor, Tensor],
    weight: tuple[Tensor, Tensor],
    out: Tensor,
    **_: Any,
) -> None:
    values, scales = inputs
    dense = (values.float().unflatten(-1, (-1, FP8_BLOCK)) * scales[..., None]).flatten(-2)
    out.copy_(torch.einsum(equation, dense, _dense(*weight).unflatten(0, (out.shape[1], -1))))


def widening_matmul(left: Tensor, right: Tensor, out_dtype: torch.dtype) -> Tensor:
    return (left.float() @ right.float()).to(out_dtype)


def install() -> None:
    register_linear_kernel(SimBlockLinear, PlatformEnum.OOT, "fp8_block")

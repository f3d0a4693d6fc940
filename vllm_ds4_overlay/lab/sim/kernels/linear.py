"""Block-FP8 matrix products. Activations are not quantized, except on the way into wo_a."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.kernels.linear import register_linear_kernel
from vllm.model_executor.kernels.linear.fp8.block_base import Fp8BlockLinearKernel
from vllm.model_executor.kernels.linear.mxfp8.emulation import EmulationMxfp8LinearKernel
from vllm.model_executor.kernels.linear.mxfp8.Mxfp8LinearKernel import Mxfp8LinearLayerConfig
from vllm.platforms import PlatformEnum

from vllm_ds4_overlay.lab.sim.chips import UNGROUPED_LINEAR_BACKENDS
from vllm_ds4_overlay.reference.numerics import FP8_BLOCK, dequantize_fp8
from vllm_ds4_overlay.reference.rules import KernelRuleError, check_tensor

_dequantized = WeakTensorKeyDictionary()


def _dense(weight: Tensor, scales: Tensor) -> Tensor:
    if weight not in _dequantized:
        _dequantized[weight] = dequantize_fp8(weight, scales)
    return _dequantized[weight]


class SimBlockLinear(Fp8BlockLinearKernel):
    apply_input_quant = False

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        kernels = get_current_vllm_config().kernel_config
        by_format = kernels.linear_backend_per_quant or {}
        backend = by_format.get("fp8_block_w8a8") or kernels.linear_backend
        self._is_deep_gemm = envs.VLLM_USE_DEEP_GEMM and backend not in UNGROUPED_LINEAR_BACKENDS

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None

    def process_weights_after_loading(self, layer: Any) -> None:
        super().process_weights_after_loading(layer)
        if self._is_deep_gemm and getattr(layer, "is_bmm", False):
            params = self._get_layer_params(layer)
            for parameter in (params.weight, params.block_scale):
                parameter.data = parameter.data.unflatten(0, (layer.bmm_batch_size, -1))

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        check_tensor("a dense weight", B, torch.float8_e4m3fn, (None, A.shape[1]))
        return A.float() @ _dense(B, Bs).T


class SimMxfp8Linear(EmulationMxfp8LinearKernel):
    """vLLM's own BF16 form of MXFP8 weights, as on SM90. Many CPUs multiply BF16 slowly."""

    def apply_weights(self, layer: Any, x: Tensor, bias: None = None) -> Tensor:
        check_tensor(
            "a dense layer's input", x, torch.bfloat16, (*x.shape[:-1], layer.weight.shape[1])
        )
        return torch.nn.functional.linear(x.float(), layer.weight.float(), bias).bfloat16()


def mxfp8_kernel(**layer: Any) -> SimMxfp8Linear:
    """vLLM's registry of these kernels has no place for `wo_a` on another platform."""
    return SimMxfp8Linear(Mxfp8LinearLayerConfig(**layer))


def grouped_einsum(
    equation: str,
    inputs: tuple[Tensor, Tensor],
    weight: tuple[Tensor, Tensor],
    out: Tensor,
    **_: Any,
) -> None:
    values, scales = inputs
    check_tensor("the einsum's input", values, torch.float8_e4m3fn, (None, None, None))
    tokens, groups, width = values.shape
    check_tensor("the einsum's input scales", scales, torch.float32, (tokens, groups, None))
    check_tensor("the einsum's output", out, torch.bfloat16, (tokens, groups, None))
    name = "wo_a, which only DeepGEMM's linear backend prepares for its einsum,"
    check_tensor(name, weight[0], torch.float8_e4m3fn, (groups, out.shape[2], width))
    dense = (values.float().unflatten(-1, (-1, FP8_BLOCK)) * scales[..., None]).flatten(-2)
    out.copy_(torch.einsum(equation, dense, _dense(*weight)))


def widening_matmul(left: Tensor, right: Tensor, out_dtype: torch.dtype) -> Tensor:
    if left.dtype != right.dtype or (left.dim(), right.dim()) != (2, 2):
        raise KernelRuleError("torch.mm takes two matrices of one dtype")
    return (left.float() @ right.float()).to(out_dtype)


def install() -> None:
    register_linear_kernel(SimBlockLinear, PlatformEnum.OOT, "fp8_block")

"""Routed experts. The backend keeps its real name, so vLLM rounds widths as it would for it."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod, modular_kernel
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.oracle import fp8, mxfp4, nvfp4
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod
from vllm.model_executor.layers.quantization.modelopt import ModelOptNvFp4FusedMoE
from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4MoEMethod

from vllm_ds4_overlay.lab.sim.chips import check_experts, current_chip
from vllm_ds4_overlay.lab.sim.rebind import rebind
from vllm_ds4_overlay.reference.numerics import dequantize_fp4, dequantize_fp8
from vllm_ds4_overlay.reference.rules import KernelRuleError

_IMAGE_IDS = 5


def route(
    weights: Tensor,
    chosen: Tensor,
    _: Tensor,
    logits: Tensor,
    renormalize: bool,
    factor: float,
    bias: Tensor | None,
    tokens: Tensor | None,
    table: Tensor | None,
    is_padding: Tensor | None = None,
    bias_vl: Tensor | None = None,
    image_sentinel_lo: int = 0,
) -> None:
    scores = torch.nn.functional.softplus(logits.float()).sqrt()
    if bias is not None and bias_vl is not None and tokens is not None:
        is_image = (tokens >= image_sentinel_lo) & (tokens < image_sentinel_lo + _IMAGE_IDS)
        bias = torch.where(is_image[:, None], bias_vl, bias)
    if table is not None and tokens is not None:
        chosen.copy_(table[tokens.long()])
    else:
        chosen.copy_((scores if bias is None else scores + bias).topk(chosen.shape[1]).indices)
    picked = scores.gather(1, chosen.long())
    weights.copy_(factor * picked / (picked.sum(-1, keepdim=True) if renormalize else 1))


class SimExperts(modular_kernel.FusedMoEExpertsModular):
    expects_unquantized_inputs = True

    def __init__(self, *, gate_up: Tensor, down: Tensor, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._gate_up, self._down = gate_up, down

    @staticmethod
    def _supports_current_device(*_: Any) -> bool:
        return True

    _supports_no_act_and_mul = _supports_quant_scheme = _supports_current_device
    _supports_activation = _supports_parallel_config = _supports_current_device

    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.Standard

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def moe_problem_size(self, a1: Tensor, w1: Tensor, w2: Tensor, topk_ids: Tensor) -> Any:
        return len(w1), len(a1), w1.shape[1], a1.shape[-1], topk_ids.shape[1]

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any, **__: Any) -> Any:
        return (0,), (0,), (M, K)

    def apply(
        self, *, output: Tensor, hidden_states: Tensor, topk_ids: Tensor, **call: Any
    ) -> None:
        local = topk_ids if call["expert_map"] is None else call["expert_map"][topk_ids.long()]
        limit = self.moe_config.swiglu_limit or torch.inf
        total = torch.zeros(output.shape)
        for expert in local[local >= 0].unique().tolist():
            token, choice = (local == expert).nonzero(as_tuple=True)
            gate, up = (hidden_states[token].float() @ self._gate_up[expert].T).chunk(2, dim=-1)
            inner = torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
            inner *= call["topk_weights"][token, choice, None]
            total.index_add_(0, token, inner @ self._down[expert].T)
        output.copy_(total)


def _backend_name(moe_config: Any) -> str:
    chip, name = current_chip(), moe_config.moe_backend
    if name.startswith(chip.lacks):
        raise KernelRuleError(f"--moe-backend {name} does not run on SM {chip.capability}")
    return chip.default_moe_backend if name == "auto" else name


def _select_mxfp4(config: Any) -> tuple[Any, type]:
    return mxfp4._get_requested_backends(_backend_name(config), None)[0], SimExperts


def _select_fp8(config: Any, **_: Any) -> tuple[Any, type]:
    return fp8.map_fp8_backend(_backend_name(config)), SimExperts


def _select_nvfp4(config: Any, **_: Any) -> tuple[Any, type]:
    name = "flashinfer_cutlass" if config.moe_backend == "auto" else _backend_name(config)
    return nvfp4.map_nvfp4_backend(name), SimExperts


def _prepare(method: Any, layer: Any) -> None:
    """Stands in for a backend's repacking, by expanding the weights to FP32."""
    weights, width = (layer.w13_weight, layer.w2_weight), layer.intermediate_size_per_partition
    if isinstance(method, Mxfp4MoEMethod):
        check_experts(method.mxfp4_backend.name, width, layer.use_ep)
        dense = map(dequantize_fp4, weights, (layer.w13_weight_scale, layer.w2_weight_scale))
    elif isinstance(method, ModelOptNvFp4FusedMoE):
        check_experts(method.nvfp4_backend.name, width, layer.use_ep)
        per_row = layer.w13_weight_scale_2.repeat_interleave(width, dim=1)[..., None]
        scales = (
            layer.w13_weight_scale.float() * per_row,
            layer.w2_weight_scale.float() * layer.w2_weight_scale_2[:, None, None],
        )
        dense = map(dequantize_fp4, weights, scales)
    elif isinstance(method, Fp8MoEMethod):
        scales = (layer.w13_weight_scale_inv, layer.w2_weight_scale_inv)
        dense = map(dequantize_fp8, weights, scales)
    else:
        dense = map(Tensor.float, weights)
    method.moe_quant_config = FUSED_MOE_UNQUANTIZED_CONFIG
    method.moe_kernel = make_moe_kernel(
        method.moe_quant_config,
        method.moe,
        SimExperts,
        layer._expert_routing_tables(),
        experts_kwargs=dict(zip(("gate_up", "down"), dense, strict=True)),
    )


def install() -> None:
    rebind(
        {
            f"{mxfp4.__name__}:select_deepseek_v4_mxfp4_moe_backend": _select_mxfp4,
            f"{fp8.__name__}:select_fp8_moe_backend": _select_fp8,
            f"{nvfp4.__name__}:select_nvfp4_moe_backend": _select_nvfp4,
        }
    )
    for method in (Mxfp4MoEMethod, ModelOptNvFp4FusedMoE, Fp8MoEMethod, UnquantizedFusedMoEMethod):
        method.process_weights_after_loading = _prepare

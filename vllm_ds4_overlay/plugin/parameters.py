"""Where in vLLM's modules each sharded checkpoint tensor belongs."""

from typing import Any

import torch
from vllm.model_executor.models.utils import extract_layer_index
from vllm.models.deepseek_v4.nvidia.model import DeepseekV4DecoderLayer

from vllm_ds4_overlay.errors import BadInputError
from vllm_ds4_overlay.plan.shard_plan import Dim
from vllm_ds4_overlay.plan.tensors import TensorSpec

_HALF = {"w1": 0, "w3": 1}  # vLLM stacks an expert's gate and up projections


def decoder_layers(model: torch.nn.Module) -> dict[int, Any]:
    """This pipeline stage's layers, by the number that vLLM gave each."""
    return {
        extract_layer_index(module.attn.prefix): module
        for module in model.modules()
        if isinstance(module, DeepseekV4DecoderLayer)
    }


def find_parameter(model: Any, layer: Any, spec: TensorSpec) -> torch.nn.Parameter | None:
    """None for the embedding or head of another pipeline stage."""
    assert spec.split is not None
    *_, matrix, kind = spec.name.split(".")
    if spec.split.dim is Dim.VOCAB:
        model = getattr(model, "language_model", model)
        owner = model.lm_head if matrix == "head" else model.model.embed_tokens
        return getattr(owner, "weight", None)
    if spec.split.dim is Dim.HEADS:
        return layer.attn.attn_sink
    stem = "weight"
    if spec.split.dim is Dim.ROUTED:
        owner, stem = (
            layer.ffn.experts.routed_experts,
            f"{'w13' if matrix in _HALF else 'w2'}_weight",
        )
    elif spec.split.dim is Dim.SHARED:
        owner = getattr(
            layer.ffn.shared_experts, "gate_up_proj" if matrix in _HALF else "down_proj"
        )
    else:
        owner = getattr(layer.attn, matrix)
    if kind != "weight":
        stem += "_scale" if hasattr(owner, f"{stem}_scale") else "_scale_inv"
    if not hasattr(owner, stem):
        raise BadInputError(
            f"the config leaves {spec.name.rpartition('.')[0]} unquantized (ignored_layers or "
            "modules_to_not_convert), and the shard plan has no such mixed layout"
        )
    return getattr(owner, stem)


def region(parameter: torch.Tensor, layer: Any, spec: TensorSpec) -> torch.Tensor:
    """The part of a parameter that a spec fills. Routed experts keep their leading axis."""
    assert spec.split is not None
    if spec.split.dim is Dim.HEADS:
        # The sinks past these belong to the kernel's own head padding, and stay as vLLM made them.
        return parameter.data[: layer.attn.n_local_heads]
    half = _HALF.get(spec.name.split(".")[-2])
    return parameter.data if half is None else parameter.data.chunk(2, dim=-2)[half]

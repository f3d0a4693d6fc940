"""Checks that vLLM has built each draft stage as the right layer, uncompressed, with plain RoPE."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.models.base import Model

if TYPE_CHECKING:
    from vllm.models.deepseek_v4.nvidia.model import DeepseekV4DecoderLayer

_POSITIONS = 64  # far enough to turn the slowest pair of any scaled RoPE measurably


def check_built_draft(
    layers: Mapping[int, DeepseekV4DecoderLayer], model: Model, theta: float
) -> None:
    if list(layers) != (planned := [model.layers + n for n in range(model.draft_stages)]):
        raise Ds4Error(f"vLLM built the draft's stages as layers {list(layers)}, not {planned}")
    for stage, number in enumerate(planned):
        if fault := _fault(layers[number], theta):
            raise Ds4Error(
                f"vLLM built draft stage mtp.{stage} (layer {number}) with {fault}; "
                "its drafts would be wrong. Serve without the draft, or use a supported vLLM."
            )


def _fault(layer: DeepseekV4DecoderLayer, theta: float) -> str | None:
    # vLLM's V4 counts an uncompressed layer as ratio 1. V4.1's own ratio 1 shows in scaled RoPE.
    if layer.attn.compress_ratio > 1:
        return f"compression ratio {layer.attn.compress_ratio} instead of 1"
    table = layer.attn.rotary_emb.cos_sin_cache[:_POSITIONS]
    if table.dtype != torch.float32:
        return f"a RoPE table in {table.dtype} instead of FP32"
    if not table.is_meta and not _is_plain_rope(table, theta):
        return "scaled RoPE instead of plain"
    return None


def _is_plain_rope(table: torch.Tensor, theta: float) -> bool:
    positions, pairs = len(table), table.shape[1] // 2
    with torch.device("cpu"):
        turns = theta ** -(torch.arange(pairs, dtype=torch.float64) / pairs)
        angles = torch.outer(torch.arange(positions, dtype=torch.float64), turns)
    plain = torch.cat([angles.cos(), angles.sin()], dim=-1).float()
    return torch.allclose(table.cpu(), plain, atol=1e-4)

"""vLLM gets a draft's identity right by itself. This stops the start if it ever does not."""

from collections.abc import Mapping
from typing import Any

import torch

from vllm_ds4_overlay.errors import Ds4Error
from vllm_ds4_overlay.plan.draft import DraftStage, draft_stages
from vllm_ds4_overlay.plan.geometry import Geometry

_POSITIONS = 64  # far enough to turn the slowest pair of any scaled RoPE measurably


def check_built_draft(layers: Mapping[int, Any], geometry: Geometry, vllm_config: Any) -> None:
    stages = draft_stages(geometry)
    if list(layers) != (planned := [stage.layer for stage in stages]):
        raise Ds4Error(f"vLLM built the draft's stages as layers {list(layers)}, not {planned}")
    theta = vllm_config.model_config.hf_config.rope_theta
    for stage in stages:
        if fault := _fault(layers[stage.layer], stage, theta):
            raise Ds4Error(
                f"vLLM built draft stage mtp.{stage.stage} (layer {stage.layer}) with {fault}; "
                "its drafts would be wrong. Serve without the draft, or use a supported vLLM."
            )


def _fault(layer: Any, stage: DraftStage, theta: float) -> str | None:
    if layer.attn.compress_ratio != stage.ratio:
        return f"compression ratio {layer.attn.compress_ratio} instead of {stage.ratio}"
    table = layer.attn.rotary_emb.cos_sin_cache[:_POSITIONS]
    if table.dtype != torch.float32:
        return f"a RoPE table in {table.dtype} instead of FP32"
    if not table.is_meta and not torch.allclose(table.cpu(), _plain_rope(table, theta), atol=1e-4):
        return "scaled RoPE instead of plain"
    return None


def _plain_rope(like: torch.Tensor, theta: float) -> torch.Tensor:
    positions, pairs = len(like), like.shape[1] // 2
    with torch.device("cpu"):
        turns = theta ** -(torch.arange(pairs, dtype=torch.float64) / pairs)
        angles = torch.outer(torch.arange(positions, dtype=torch.float64), turns)
    return torch.cat([angles.cos(), angles.sin()], dim=-1).float()

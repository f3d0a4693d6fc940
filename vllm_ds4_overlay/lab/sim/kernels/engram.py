"""Engram's gate. Its hashing and its sharded lookup stay vLLM's own Triton kernels."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm.models.deepseek_v41.common.engram import Engram

from vllm_ds4_overlay.reference.numerics import rms_normalize
from vllm_ds4_overlay.reference.rules import check_tensor

_SMS = 2  # the lookup runs a program on each, and the interpreter runs them in turn


def gated_update(
    engram: Any, streams: Tensor, kv: Tensor, is_text: Tensor | None, tokens: int
) -> Tensor:
    """`kv` has a key for each residual stream, and then one value for all."""
    _, count, width = streams.shape
    check_tensor("Engram's keys and value", kv, torch.bfloat16, (tokens, (count + 1) * width))
    keys, value = kv.float().unflatten(1, (-1, width)).split([count, 1], dim=1)
    query = rms_normalize(streams, engram.eps) * engram.q_weight
    match = (query * rms_normalize(keys, engram.eps) * engram.k_weight).sum(-1) / width**0.5
    gate = match.abs().clamp(min=engram.clamp_value).sqrt().copysign(match).sigmoid()
    if is_text is not None:
        gate = gate * is_text[:, None]
    return (streams + gate[..., None] * value).to(streams.dtype)


def install() -> None:
    Engram._post_wkv = gated_update
    torch.accelerator.current_device_index = lambda: 0
    torch.cuda.get_device_properties = lambda device=None: SimpleNamespace(  # type: ignore[assignment, return-value]
        multi_processor_count=_SMS
    )

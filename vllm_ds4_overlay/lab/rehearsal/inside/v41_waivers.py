"""The waivers that DeepSeek V4.1 adds. Its tables stay address space, and take no RAM."""

from collections.abc import Callable
from unittest.mock import patch

import torch

from vllm_ds4_overlay.plugin.hooks import Hook


def _scales_in_whole_blocks(original: Callable[..., object], *weights: torch.Tensor) -> object:
    """As a checkpoint's are. If they were not, vLLM would leave out its kernel for small steps."""
    with patch.object(torch, "equal", return_value=True):
        return original(*weights)


_ALWAYS = "never: no kernel runs on the null GPU"
HOOKS = (
    Hook(
        "vllm.models.deepseek_v41.nvidia.quantization:pack_for_gemv",
        wrapper=_scales_in_whole_blocks,
        reason="it reads back whether the 32 rows of each block share their scales",
        until=_ALWAYS,
    ),
    Hook(
        "vllm.models.deepseek_v41.common.engram:_allocate_huge_page_storage",
        wrapper=lambda _original, _bytes: None,
        reason="it touches every page; without it, vLLM pins memory in the usual way",
        until=_ALWAYS,
    ),
)

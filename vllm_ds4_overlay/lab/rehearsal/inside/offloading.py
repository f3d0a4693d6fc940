"""Weights and caches that vLLM keeps in host memory stay address space, and take no RAM."""

from collections.abc import Callable
from unittest.mock import patch

import torch

from vllm_ds4_overlay.plugin.hooks import Hook


def _fill_unless_on_host(
    original: Callable[..., None], param: torch.Tensor, *args: object, **options: object
) -> None:
    if not param.is_cpu:
        original(param, *args, **options)


def _pin_without_copying(original: Callable[..., object], *args: object, **named: object) -> object:
    with patch.object(torch.Tensor, "pin_memory", lambda t: torch.empty_like(t, pin_memory=True)):
        return original(*args, **named)


_ALWAYS = "never: no kernel runs on the null GPU"
HOOKS = (
    Hook(
        "vllm.model_executor.model_loader.dummy_loader:initialize_single_dummy_weight",
        ("param",),
        wrapper=_fill_unless_on_host,
        reason="it would write every page of a weight in host memory",
        until=_ALWAYS,
    ),
    Hook(
        "vllm.model_executor.offloader.uva:UVAOffloader._maybe_offload_to_cpu",
        wrapper=_pin_without_copying,
        reason="it pins each weight by copying it on the CPU",
        until=_ALWAYS,
    ),
    *(
        Hook(
            f"vllm.v1.kv_offload.cpu.shared_offload_region:{name}",
            wrapper=lambda *_arguments: None,
            reason="it touches every page of the offloaded KV cache",
            until=_ALWAYS,
        )
        for name in ("_madvise_populate_write", "SharedOffloadRegion.prefault")
    ),
)

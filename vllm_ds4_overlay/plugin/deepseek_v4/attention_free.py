"""Takes the attention out of a layer on a rank whose heads would all be padding.

The layer's KV caches stay. vLLM orders a batch's tokens and picks its CUDA graphs by the caches
that a rank has, so a rank without them could sum its experts' output into the wrong tokens.
"""

import sys
from collections.abc import Callable
from functools import partial

import torch
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.linear import LinearBase

_SPLIT_PARTS = ("attn_sink", "wq_b", "wo_a", "wo_b")


def drop_attention(attention: torch.nn.Module, in_draft: bool) -> None:
    """What is dropped matches `needs_heads` in the list of tensors, and the loader checks that."""
    for name in _SPLIT_PARTS:
        delattr(attention, name)
    for module in () if in_draft else list(attention.modules()):
        linears = [name for name, part in module.named_children() if isinstance(part, LinearBase)]
        for name in [*linears, *dict(module.named_parameters(recurse=False))]:
            delattr(module, name)
    attention.forward = _add_zeros


def _add_zeros(_positions: torch.Tensor, hidden: torch.Tensor, _scaling: None) -> torch.Tensor:
    return tensor_model_parallel_all_reduce(torch.zeros_like(hidden))


def tune_alone(attention: torch.nn.Module) -> None:
    """For the other ranks. FlashInfer's autotuner would wait for those that skip attention."""
    attention.forward = partial(_without_tuning_group, attention.forward)


def _without_tuning_group(forward: Callable[..., torch.Tensor], *inputs: object) -> torch.Tensor:
    tuner = sys.modules.get("flashinfer.autotuner")
    if tuner is None or (group := tuner.get_autotune_process_group()) is None:
        return forward(*inputs)
    tuner.set_autotune_process_group(None)
    try:
        return forward(*inputs)
    finally:
        tuner.set_autotune_process_group(group)

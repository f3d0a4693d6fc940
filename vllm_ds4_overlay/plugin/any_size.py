"""What our architectures need in a worker at every size, also where vLLM's own classes run them."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

import torch

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.libc import memory_file
from vllm_ds4_overlay.checkpoint.dtypes import convert_scale
from vllm_ds4_overlay.plugin import checkpoint_checks, config
from vllm_ds4_overlay.plugin.adapter import Adapter
from vllm_ds4_overlay.plugin.adapters import BY_CLASS
from vllm_ds4_overlay.plugin.hooks import Hooks, apply_all

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig
    from vllm.distributed.device_communicators.custom_all_reduce import CustomAllreduce
    from vllm.model_executor.layers.fused_moe import RoutedExperts

type Weights = Iterable[tuple[str, torch.Tensor]]
LOADING_HOOKS = Hooks(until="vLLM's expert loader refuses a remainder, or loads it")
HOOKS = Hooks(until="vLLM's custom all-reduce returns the sum during graph warm-up")


@contextmanager
def constructing(vllm_config: VllmConfig, class_name: str) -> Iterator[None]:
    checkpoint_checks.check_in_worker(vllm_config)
    apply_all(HOOKS)
    supply_memfd()
    adapter = BY_CLASS[class_name]
    draft = adapter.DRAFT_CLASSES.get(class_name)
    source = config.real_config(config.source(vllm_config, draft))
    with apply_all(adapter.any_size_hooks(source, is_draft=draft is not None)):
        yield


def supply_memfd() -> None:
    """vLLM's KV offloading and V4.1's tables need it, and portable builds of Python lack it."""
    vars(os).setdefault("MFD_CLOEXEC", 1)  # the only flag that vLLM passes, and the default
    vars(os).setdefault("memfd_create", lambda name, _flags=1: memory_file(name))


def load(
    adapter: Adapter,
    model_config: ModelConfig,
    load_weights: Callable[[Weights], set[str]],
    weights: Weights,
) -> set[str]:
    if (exponents := adapter.scales_are_exponents(model_config)) is not None:
        weights = ((name, convert_scale(name, tensor, exponents)) for name, tensor in weights)
    with apply_all(() if config.is_planned(model_config) else LOADING_HOOKS):
        return load_weights(weights)


@LOADING_HOOKS.wrap(
    "vllm.model_executor.layers.fused_moe:RoutedExperts._load_w13",
    "vllm.model_executor.layers.fused_moe:RoutedExperts._load_w2",
    reason="it drops the scales that do not divide over the ranks, without an error",
)
def _refuse_remainder(
    original: Callable[..., None], layer: RoutedExperts, *args: object, **kwargs: object
) -> None:
    call: dict[str, Any] = dict(zip(_positions(original), args, strict=False)) | kwargs
    tensor, ranks = call["loaded_weight"], layer.moe_config.moe_parallel_config.tp_size
    if tensor.ndim and not call.get("load_full") and tensor.shape[call["shard_dim"]] % ranks:
        raise BadInputError(
            f"{layer.layer_name}: an expert's tensor of shape {list(tensor.shape)} does not divide "
            f"over {ranks} ranks. Use another size, or --enable-expert-parallel."
        )
    original(layer, *args, **kwargs)


@cache
def _positions(method: Callable[..., None]) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]


@HOOKS.wrap(
    "vllm.distributed.device_communicators.custom_all_reduce:CustomAllreduce.custom_all_reduce",
    reason="during graph warm-up it returns uninitialised memory, on which experts are then routed",
)
def _reduce_in_warm_up(
    original: Callable[..., object], reducer: CustomAllreduce, tensor: torch.Tensor
) -> object:
    if not reducer._IS_CAPTURING or torch.cuda.is_current_stream_capturing():
        return original(reducer, tensor)
    reducer._IS_CAPTURING = False  # the eager path stages its input, and records no address
    try:
        return original(reducer, tensor)
    finally:
        reducer._IS_CAPTURING = True

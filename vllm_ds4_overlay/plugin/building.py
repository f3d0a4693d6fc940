"""Runs vLLM's own constructors with the sizes that the plan gives this rank."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from vllm.model_executor.models.utils import build_target_embed_for_drafter

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.log import logger
from vllm_ds4_overlay.models import read_model
from vllm_ds4_overlay.plugin import config
from vllm_ds4_overlay.plugin.adapters import BY_CLASS
from vllm_ds4_overlay.plugin.builder import HOOKS, Builder
from vllm_ds4_overlay.plugin.hooks import apply_all
from vllm_ds4_overlay.plugin.launch_checks import request_of
from vllm_ds4_overlay.plugin.loading import Loader, ReloadGuard
from vllm_ds4_overlay.policy.planned import check_loading

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def build(
    module: torch.nn.Module,
    construct: Callable[[], None],
    class_name: str,
    vllm_config: VllmConfig,
    prefix: str,
) -> Loader:
    adapter, multimodal = BY_CLASS[class_name], vllm_config.model_config.multimodal_config
    if multimodal and multimodal.mm_encoder_only:
        raise BadInputError("--mm-encoder-only has no language model to shard; use one rank")
    if class_name == adapter.WRAPPER_CLASS:
        return _build_wrapper(module, construct)
    draft = adapter.DRAFT_CLASSES.get(class_name)
    if not any(base.__module__.startswith(adapter.PACKAGE) for base in type(module).__mro__):
        raise BadInputError(
            f"this size of {adapter.ARCHITECTURE.NAME} is only planned for vLLM's NVIDIA model code"
        )
    check_loading(request_of(vllm_config))  # for a config that was made without EngineArgs
    model = read_model(config.real_config(config.source(vllm_config, draft)))
    parallel = config.parallelism(
        vllm_config.parallel_config, adapter.uses_sequence_parallel(vllm_config)
    )
    layout = config.layout_of(vllm_config.model_config)
    builder = Builder(vllm_config, model, draft is not None, parallel, layout)
    hooks = (*HOOKS, *adapter.BUILD_HOOKS)
    # The hooks last for this constructor alone, so no other model ever meets them.
    with apply_all([replace(hook, wrapper=partial(hook.wrapper, builder)) for hook in hooks]):
        construct()
        # vLLM would add this embedding of a last pipeline stage later, without the hooks.
        build_target_embed_for_drafter(module, vllm_config, prefix)
    module.ds4_reload_guard = ReloadGuard()
    if draft:
        adapter.check_draft(adapter.decoder_layers(module), builder.model, vllm_config)
    else:
        adapter.finish(module, vllm_config, builder.plan)
    if builder.rank == 0:
        logger.info(
            "DS4 plan for the %s, %s", "draft" if draft else "target", builder.plan.describe()
        )
    load_format = vllm_config.load_config.load_format
    return Loader(adapter, builder.model, builder.plan, builder.rank, builder.is_draft, load_format)


def _build_wrapper(module: torch.nn.Module, construct: Callable[[], None]) -> Loader:
    """The wrapper renames tensors and hands them on in batches, so the loading moves out to it."""
    construct()
    return vars(module.get_submodule("language_model")).pop("ds4_loader")

"""Pads a model's config to the plan's virtual sizes, and refuses at once what cannot be right."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_ds4_overlay.base.drafts import FIX_BY_FLAG, Draft, wrong_draft
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.log import logger
from vllm_ds4_overlay.base.values import one_of
from vllm_ds4_overlay.base.variables import Variable, unknown_variables
from vllm_ds4_overlay.models import read_model
from vllm_ds4_overlay.models.base import Architecture
from vllm_ds4_overlay.plugin.adapters import BY_CLASS
from vllm_ds4_overlay.plugin.hooks import Hooks
from vllm_ds4_overlay.sharding.plan import Layout, Parallelism, ShardPlan

if TYPE_CHECKING:
    from vllm.config import ModelConfig, ParallelConfig, VllmConfig
    from vllm.engine.arg_utils import EngineArgs

# Kept on hf_config, which vLLM sends to its workers and hashes into its cache keys.
_RECORD = "ds4_overlay"
_met_ours = False
HOOKS = Hooks()


def is_planned(model_config: ModelConfig) -> bool:
    return hasattr(getattr(model_config, "hf_config", None), _RECORD)


def depends_on_plan(model_config: ModelConfig) -> bool:
    """False also where the plan only removes padding from a size that divides."""
    return is_planned(model_config) and getattr(model_config.hf_config, _RECORD)["needed"]


def asked_layout() -> Layout:
    return Variable.LAYOUT.read(one_of(Layout)) or Layout.AUTO


def layout_of(model_config: ModelConfig) -> str:
    return getattr(model_config.hf_config, _RECORD)["layout"]


def real_config(model_config: ModelConfig) -> dict[str, Any]:
    """The checkpoint's own config, as it was before padding."""
    record = getattr(model_config.hf_config, _RECORD, {})
    return model_config.hf_text_config.to_dict() | record.get("real", {})


def source(vllm_config: VllmConfig, draft: Draft | None) -> ModelConfig:
    """The model config that vLLM builds from. A DSpark draft may come from another checkpoint."""
    own = draft_of(vllm_config) if draft is Draft.DSPARK else None
    return own or vllm_config.model_config


def parallelism(
    parallel_config: ParallelConfig | EngineArgs, sequence_parallel: bool = False
) -> Parallelism:
    return Parallelism(
        parallel_config.tensor_parallel_size,
        parallel_config.data_parallel_size * parallel_config.prefill_context_parallel_size,
        parallel_config.enable_expert_parallel,
        sequence_parallel,
        parallel_config.enable_eplb,
    )


def architecture_of(model_config: ModelConfig) -> Architecture | None:
    """None for a model that has no shard plan. It remembers that this process has met one."""
    global _met_ours
    found = BY_CLASS.get(_class_name(model_config))
    _met_ours |= found is not None
    return found.ARCHITECTURE if found else None


def has_met_ours() -> bool:
    return _met_ours


def needs_plan(model_config: ModelConfig, parallel_config: ParallelConfig | EngineArgs) -> bool:
    found = architecture_of(model_config)
    return bool(found and found.needs_plan(real_config(model_config), parallelism(parallel_config)))


def draft_of(vllm_config: VllmConfig) -> ModelConfig | None:
    """The model config of the launch's draft, if that is one of the architecture's own."""
    speculative = vllm_config.speculative_config
    draft = speculative.draft_model_config if speculative else None
    return draft if draft is not None and _draft_kind(draft) else None


def local_folder(model_config: ModelConfig) -> Path | None:
    """Where its weights lie, unless vLLM has yet to fetch them from the hub or from a bucket."""
    here = os.path.isdir(model_config.model) and not model_config.model_weights  # noqa: PTH112
    return Path(model_config.model) if here else None


def correct_formats(model_config: ModelConfig, folder: Path) -> None:
    """Makes the config describe the experts as `folder` stores them."""
    from vllm_ds4_overlay.checkpoint.formats import (
        check_overrides,
        corrections_for,
        describe_correction,
    )

    if not (changes := corrections_for(folder, real_config(model_config))):
        return
    stored = real_config(model_config) | changes
    overrides = model_config.hf_overrides if isinstance(model_config.hf_overrides, dict) else {}
    check_overrides(stored, overrides, folder)
    model_config.hf_config.update(changes)
    logger.info("DS4: %s", describe_correction(read_model(stored)))


def _class_name(model_config: ModelConfig) -> str:
    return next(iter(model_config.hf_config.architectures or ()), "")


def _draft_kind(model_config: ModelConfig) -> Draft | None:
    name = _class_name(model_config)
    return BY_CLASS[name].DRAFT_CLASSES.get(name) if name in BY_CLASS else None


@HOOKS.wrap(
    "vllm.config:ModelConfig.verify_with_parallel_config",
    reason="it refuses heads that do not divide, for a draft before any config hook runs",
    until="vLLM lets a model pad its config for a parallel size, drafts included",
)
def _verify_model(
    original: Callable[..., None], model_config: ModelConfig, parallel_config: ParallelConfig
) -> None:
    """vLLM calls this many times for one config, also with a draft's smaller size."""
    Variable.ALLREDUCE.switch()  # refuses a bad value before any worker starts
    if architecture := architecture_of(model_config):
        stored = architecture.draft_in(real_config(model_config))
        if fault := wrong_draft(_draft_kind(model_config), stored, FIX_BY_FLAG):
            raise BadInputError(f"this checkpoint {fault}")
        if folder := local_folder(model_config):
            correct_formats(model_config, folder)
        if needs_plan(model_config, parallel_config):
            pad(model_config, parallel_config)
    original(model_config, parallel_config)


def pad(model_config: ModelConfig, parallel_config: ParallelConfig, needed: bool = True) -> None:
    if is_planned(model_config) and parallel_config.tensor_parallel_size == 1:
        return  # a draft that claims one rank is still built on the target's
    model = read_model(real_config(model_config))
    plan = ShardPlan(model.dimensions, parallelism(parallel_config))
    keys = BY_CLASS[_class_name(model_config)].PADDED_KEYS
    real = {key: model.dimensions[dim].total for key, dim in keys.items()}
    record = {"real": real, "layout": str(asked_layout()), "needed": needed}
    model_config.hf_text_config.update({key: plan.virtual(dim) for key, dim in keys.items()})
    model_config.hf_config.update({_RECORD: record})
    model_config.model_arch_config = model_config.get_model_arch_config()


@HOOKS.wrap(
    "vllm.config:VllmConfig.try_verify_and_update_config",
    reason="the first place that sees the model and its draft together",
    until="vLLM lets a plugin add a check to a model's own config hook",
)
def _verify_launch(original: Callable[..., None], vllm_config: VllmConfig) -> None:
    original(vllm_config)
    model_config, parallel = vllm_config.model_config, vllm_config.parallel_config
    if model_config is None or not (architecture := architecture_of(model_config)):
        return
    _check_variables()
    if draft := draft_of(vllm_config):
        stored = _with_stored_keys(source(vllm_config, _draft_kind(draft)))
        if fault := architecture.draft_fault(stored):
            raise BadInputError(fault)
    if model_config.enable_sleep_mode and needs_plan(model_config, parallel):
        logger.warning(
            "DS4: sleep at level 1 only; level 2 discards weights that cannot be reloaded"
        )


@cache
def _check_variables() -> None:
    Variable.AMPERE_SELFTEST.switch()  # refuses a bad value before any worker starts
    if unknown := unknown_variables():
        logger.warning("DS4: vllm-ds4-overlay does not read %s", ", ".join(unknown))


def _with_stored_keys(model_config: ModelConfig) -> dict[str, Any]:
    """transformers drops some keys that describe the draft, so those come from the file."""
    from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

    folder = model_config.hf_config_path or model_config.model
    stored = get_hf_file_to_dict("config.json", folder, model_config.revision) or {}
    return stored | real_config(model_config)

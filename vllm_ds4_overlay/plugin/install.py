"""Applies the hooks that every vLLM process gets. It imports none of vLLM's model code.

Every model meets these hooks, so each falls back to vLLM's own behaviour if it breaks.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from vllm_ds4_overlay.base.log import logger
from vllm_ds4_overlay.base.secret_flags import withheld
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.plugin import (
    all_reduce_selection,
    checkpoint_checks,
    config,
    dependencies,
    front_end,
    heartbeat,
    launch_checks,
    registry,
    secret_flags,
)
from vllm_ds4_overlay.plugin.hooks import Fallback, Hook, VllmChangedError, apply_all, problems

if TYPE_CHECKING:
    from vllm.config import ModelConfig
    from vllm.engine.arg_utils import EngineArgs

_ON_CONFIG, _IN_WORKER = launch_checks.HOOKS
_MODEL_HOOKS = (*config.HOOKS, _ON_CONFIG, *checkpoint_checks.HOOKS, *all_reduce_selection.HOOKS)
HOOKS = (*_MODEL_HOOKS, _IN_WORKER, *front_end.HOOKS)


def install() -> None:
    if beats := heartbeat.hooks():
        if lacking := problems((*beats, *dependencies.HEARTBEAT)):
            logger.warning("DS4: the supervisor gets no heartbeat: %s", "; ".join(lacking))
        else:
            _apply(beats)
    if withheld(os.environ):  # by our launcher; these have no fallback, which would show a secret
        apply_all(secret_flags.HOOKS)
    elif not problems(parsing := secret_flags.HOOKS[:1]):  # it names a secret that is missing
        _apply(parsing)
    if not problems(
        serving_needs := (*front_end.HOOKS, *dependencies.PARSER_REGISTRY)
    ):  # a key stays guarded, whatever else has changed
        _apply(front_end.HOOKS)
        front_end.register_parsers()
    if (
        found := problems((*_MODEL_HOOKS, *serving_needs, *dependencies.START))
        or registry.problems()
    ):
        guard = Hook(
            "vllm.engine.arg_utils:EngineArgs.create_model_config",
            wrapper=partial(_stop_if_needed, tuple(found)),
            reason="on a vLLM that has changed, stop the launches that need us and no others",
            until="never",
        )
        if guard.problem() is None:
            _apply([guard])
        return
    _apply(_MODEL_HOOKS)
    # A process that starts workers has imported this module, which would cost any other seconds.
    is_imported = _IN_WORKER.target.partition(":")[0] in sys.modules
    if is_imported and not problems((_IN_WORKER, *dependencies.HOST_CHECK)):
        _apply([_IN_WORKER])
    registry.register_variants()


def _apply(hooks: Iterable[Hook]) -> None:
    for hook in hooks:
        hook.with_fallback(_FALLBACK).apply()


def _is_ours() -> bool:
    with suppress(ImportError):  # on a vLLM that has changed, `_stop_if_needed` says so
        from vllm.config import get_current_vllm_config_or_none

        # A spawned worker is handed its config, and has made none.
        if (current := get_current_vllm_config_or_none()) and current.model_config:
            config.architecture_of(current.model_config)
    return config.has_met_ours() or bool(Variable.ALLREDUCE.switch())


_FALLBACK = Fallback(_is_ours)


def _stop_if_needed(
    found: tuple[str, ...], original: Callable[..., ModelConfig], args: EngineArgs
) -> ModelConfig:
    model_config = original(args)
    # EngineArgs names its sizes as ParallelConfig does.
    if config.needs_plan(model_config, args) or bool(Variable.ALLREDUCE.switch()):
        raise VllmChangedError(found)
    if architecture := config.architecture_of(model_config):
        logger.warning(
            "DS4: vllm-ds4-overlay does not fit this vLLM (%s), so %s runs unchecked",
            "; ".join(found),
            architecture.NAME,
        )
    return model_config

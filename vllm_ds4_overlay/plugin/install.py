"""Applies the hooks that every vLLM process gets. It imports none of vLLM's model code.

Every model meets these hooks, so each falls back to vLLM's own behaviour if it breaks.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from typing import TYPE_CHECKING

from vllm_ds4_overlay.base.log import logger
from vllm_ds4_overlay.base.secrets import withheld
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.plugin import (
    all_reduce_selection,
    checkpoint_checks,
    command_line,
    config,
    front_end,
    heartbeat,
    launch_checks,
)
from vllm_ds4_overlay.plugin.adapters import BY_CLASS
from vllm_ds4_overlay.plugin.hooks import (
    Fallback,
    Hook,
    Hooks,
    VllmChangedError,
    apply_all,
    problems,
)
from vllm_ds4_overlay.policy.vllm_release import SUPPORTED, is_supported

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.models.registry import _BaseRegisteredModel

_ON_MODEL_CONFIG = Hooks(until="vLLM lets a model supply defaults, middleware and checks")
_ON_ENGINE_CONFIG = Hooks(until="vLLM checks V4's backends and checkpoint in its config")
_IN_ENGINE = Hooks(until="vLLM runs on a Python without `os.memfd_create`")


@_ON_MODEL_CONFIG.wrap(
    "vllm.engine.arg_utils:EngineArgs.create_model_config",
    reason="V4 gets no parsers, a key guards only some routes, and a damaged tokenizer fails later",
)
def _create_model_config(
    original: Callable[..., ModelConfig], engine_args: EngineArgs
) -> ModelConfig:
    model_config, args = original(engine_args), front_end.take_command_line(engine_args)
    architecture = config.architecture_of(model_config)
    if architecture and args:
        front_end.guard_routes(args)
    if misfits():
        _stop_if_needed(engine_args, model_config)
    elif architecture:
        front_end.register_parsers()
        if args:
            front_end.default_parsers(args, engine_args, model_config, architecture.PARSER)
        checkpoint_checks.check_tokenizer(model_config)
    return model_config


@_ON_ENGINE_CONFIG.wrap(
    "vllm.engine.arg_utils:EngineArgs.create_engine_config",
    reason="it takes options that V4 cannot run, and loads an incomplete checkpoint in silence",
)
def _create_engine_config(
    original: Callable[..., VllmConfig], engine_args: EngineArgs, *args: object, **kwargs: object
) -> VllmConfig:
    vllm_config = original(engine_args, *args, **kwargs)
    if config.architecture_of(vllm_config.model_config):
        launch_checks.check_config(engine_args, vllm_config)
        checkpoint_checks.check_new_config(vllm_config)
    return vllm_config


@_IN_ENGINE.wrap(
    "vllm.v1.engine.core:EngineCore._initialize_kv_caches",
    reason="the scheduler, which is made next, may map an offloaded KV cache through a memfd",
)
def _before_scheduler(
    original: Callable[..., object], engine: object, vllm_config: VllmConfig
) -> object:
    if config.architecture_of(vllm_config.model_config):
        from vllm_ds4_overlay.plugin.any_size import supply_memfd

        supply_memfd()
    return original(engine, vllm_config)


# These guard the API key, and stop the launches that need a vLLM which fits.
ON_ANY_VLLM = (*front_end.HOOKS, *_ON_MODEL_CONFIG)
HOOKS = (*command_line.HOOKS, *config.HOOKS, *_ON_ENGINE_CONFIG, *all_reduce_selection.HOOKS)
# An engine or a worker has imported their modules, which would cost any other process seconds.
WHERE_IMPORTED = (*_IN_ENGINE, *launch_checks.HOOKS)
SUPERVISED = (*heartbeat.HOOKS, *front_end.DRAINING_HOOKS)


def install() -> None:
    if Variable.HEARTBEAT.text():
        if lacking := _other_release() or problems(SUPERVISED):
            logger.warning("DS4: the supervisor gets no heartbeat: %s", "; ".join(lacking))
        else:
            _apply(SUPERVISED)
    if withheld(os.environ):  # by our launcher; these have no fallback, which would show a secret
        apply_all(command_line.SECRET_HOOKS)
    elif not problems(parsing := command_line.SECRET_HOOKS[:1]):  # it names a missing secret
        _apply(parsing)
    _apply(hook for hook in ON_ANY_VLLM if not hook.problem())
    if misfits():
        return
    _apply(HOOKS)
    imported = (h for h in WHERE_IMPORTED if h.target.partition(":")[0] in sys.modules)
    _apply(hook for hook in imported if not hook.problem())
    front_end.register_parsers()
    _register_variants()


@cache
def misfits() -> list[str]:
    """Why the installed vLLM cannot get the hooks of every process. Empty if it can."""
    from vllm import ModelRegistry

    gone = [f"{name} is gone" for name in BY_CLASS if name not in ModelRegistry.models]
    return _other_release() or problems((*ON_ANY_VLLM, *HOOKS)) + gone


def _other_release() -> list[str]:
    return [] if is_supported(version("vllm")) else [f"it is made for vLLM {SUPPORTED}"]


def _apply(hooks: Iterable[Hook]) -> None:
    for hook in hooks:
        hook.apply(_FALLBACK)


def _is_ours() -> bool:
    with suppress(ImportError):  # on a vLLM that has changed, `_stop_if_needed` says so
        from vllm.config import get_current_vllm_config_or_none

        # A spawned worker is handed its config, and has made none.
        if (current := get_current_vllm_config_or_none()) and current.model_config:
            config.architecture_of(current.model_config)
    return config.has_met_ours() or bool(Variable.ALLREDUCE.switch())


_FALLBACK = Fallback(_is_ours)


def _stop_if_needed(engine_args: EngineArgs, model_config: ModelConfig) -> None:
    # EngineArgs names its sizes as ParallelConfig does.
    if config.needs_plan(model_config, engine_args) or Variable.ALLREDUCE.switch():
        raise VllmChangedError(misfits())
    if architecture := config.architecture_of(model_config):
        logger.warning(
            "DS4: vllm-ds4-overlay does not fit this vLLM (%s), so %s runs unchecked",
            "; ".join(misfits()),
            architecture.NAME,
        )


@dataclass(frozen=True)
class _RegisteredVariant:
    """Wraps an entry of vLLM's registry, and loads our variant of its class.

    `register_model` would have vLLM inspect our class in a subprocess and cache the answer under
    our file's hash, where it would outlive an upgrade of vLLM. The stock answer holds for us.
    """

    class_name: str
    stock: _BaseRegisteredModel

    def inspect_model_cls(self) -> object:
        return self.stock.inspect_model_cls()

    def load_model_cls(self) -> type:
        from vllm_ds4_overlay.plugin.variants import variant

        stock: type = self.stock.load_model_cls()
        return variant(self.class_name, stock)


def _register_variants() -> None:
    from vllm import ModelRegistry

    for name in BY_CLASS:
        if not isinstance(stock := ModelRegistry.models[name], _RegisteredVariant):
            ModelRegistry.models[name] = _RegisteredVariant(name, stock)

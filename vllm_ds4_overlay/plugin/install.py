"""What every vLLM process gets at start-up. It imports no model code, so that it stays cheap."""

from collections.abc import Callable
from functools import partial
from typing import Any

from vllm_ds4_overlay.plugin import config, heartbeat, registry, routing
from vllm_ds4_overlay.plugin.hooks import Hook, VllmChangedError, problems
from vllm_ds4_overlay.plugin.settings import AllReduceMode, all_reduce_mode

HOOKS = (*config.HOOKS, *routing.START_HOOKS)
POINTS = (*HOOKS, *config.POINTS, *registry.POINTS)


def install() -> None:
    # A supervisor does without the heartbeat on a vLLM that has no place for it.
    if not problems(beats := heartbeat.hooks()):
        for hook in beats:
            hook.apply()
    if found := problems(POINTS) or registry.problems():
        guard = Hook(
            "vllm.engine.arg_utils:EngineArgs.create_model_config",
            wrapper=partial(_stop_if_needed, found),
            reason="on a vLLM that has changed, stop the launches that need us and no others",
            until="never",
        )
        if guard.problem() is None:
            guard.apply()
        return
    for hook in HOOKS:
        hook.apply()
    registry.register_variants()


def _stop_if_needed(found: list[str], original: Callable[..., Any], args: Any) -> Any:
    model_config = original(args)
    # EngineArgs names its sizes as ParallelConfig does.
    if config.needs_us(model_config, args) or all_reduce_mode() is AllReduceMode.ON:
        raise VllmChangedError(found)
    return model_config

"""Applies the rehearsal's hooks. The ranks are forked later, and share what this imports."""

from vllm_ds4_overlay.plugin.hooks import Hook, require
from vllm_ds4_overlay.rehearsal.inside import (
    ahead_of_time,
    compilers,
    nodes,
    own_runtime,
    recording,
    waivers,
)

_INSPECT_HERE = Hook(
    "vllm.model_executor.models.registry:_run_in_subprocess",
    wrapper=lambda _original, inspect: inspect(),
    reason="it imports vLLM again for each model class, to spare a CUDA context that is not there",
    until="never: it only saves time",
)
HOOKS = (
    _INSPECT_HERE,
    *nodes.HOOKS,
    *waivers.HOOKS,
    *own_runtime.HOOKS,
    *compilers.HOOKS,
    *ahead_of_time.HOOKS,
    *recording.HOOKS,
)


def install() -> None:
    require(HOOKS)
    for hook in HOOKS:
        hook.apply()
    compilers.prepare_triton()

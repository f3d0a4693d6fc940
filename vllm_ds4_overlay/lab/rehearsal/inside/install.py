"""Applies the rehearsal's hooks. The ranks are forked later, and share what this imports."""

from collections.abc import Callable, Sequence

from vllm_ds4_overlay.lab.rehearsal.inside import (
    ahead_of_time,
    compilers,
    nodes,
    offloading,
    own_runtime,
    recording,
    unused_kernels,
    v41_waivers,
    waivers,
)
from vllm_ds4_overlay.plugin.hooks import Hook, require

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
    *v41_waivers.HOOKS,
    *offloading.HOOKS,
    *own_runtime.HOOKS,
    *compilers.HOOKS,
    *unused_kernels.HOOKS,
    *ahead_of_time.HOOKS,
    *recording.HOOKS,
)


def _is_late(hook: Hook) -> bool:
    return hook.target.startswith(("flashinfer.", "vllm.models.")) or ".ampere." in hook.target


def _apply(hooks: Sequence[Hook]) -> None:
    require(hooks)
    for hook in hooks:
        hook.apply()


def _after_late_hooks(original: Callable[..., None], *args: object, **options: object) -> None:
    _apply([hook for hook in HOOKS if _is_late(hook)])
    original(*args, **options)


_IN_THE_RANK = Hook(
    "vllm.v1.worker.gpu_worker:Worker.load_model",
    wrapper=_after_late_hooks,
    reason="importing FlashInfer starts CUDA, after which vLLM could not fork its ranks",
    until="FlashInfer can be imported without CUDA",
)


def install() -> None:
    _apply([_IN_THE_RANK, *(hook for hook in HOOKS if not _is_late(hook))])
    compilers.prepare_triton()

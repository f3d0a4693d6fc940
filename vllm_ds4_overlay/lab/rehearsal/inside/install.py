"""Applies the rehearsal's hooks. The ranks are forked later, and share what this imports."""

from collections.abc import Callable

from vllm_ds4_overlay.lab.rehearsal.inside import (
    ahead_of_time,
    compilers,
    one_host,
    own_runtime,
    recording,
    waivers,
)
from vllm_ds4_overlay.lab.rehearsal.journal import note
from vllm_ds4_overlay.plugin.hooks import Hook, Hooks, apply_all

_OWN = Hooks()


@_OWN.wrap(
    "vllm.model_executor.models.registry:_run_in_subprocess",
    reason="it imports vLLM again for each model class, to spare a CUDA context that is not there",
    until="never: it only saves time",
)
def _inspect_here(_original: object, inspect: Callable[[], object]) -> object:
    return inspect()


@_OWN.wrap(
    "vllm.v1.worker.gpu_worker:Worker.load_model",
    reason="importing FlashInfer starts CUDA, after which vLLM could not fork its ranks",
    until="FlashInfer can be imported without CUDA",
)
def _after_late_hooks(original: Callable[..., None], *args: object, **options: object) -> None:
    note("phase", text="Building the model, and repacking its weights")
    apply_all([hook for hook in HOOKS if _is_late(hook)])
    original(*args, **options)


_MODULES = (one_host, waivers, own_runtime, compilers, ahead_of_time, recording)
HOOKS = (*_OWN, *(hook for module in _MODULES for hook in module.HOOKS))


def _is_late(hook: Hook) -> bool:
    return hook.target.startswith(("flashinfer.", "vllm.models.")) or ".ampere." in hook.target


def install() -> None:
    apply_all([hook for hook in HOOKS if not _is_late(hook)])
    compilers.prepare_triton()

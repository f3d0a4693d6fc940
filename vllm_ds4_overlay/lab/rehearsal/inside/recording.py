"""Writes a rank's progress, its memory and the work of each step to the journal."""

import ctypes
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any

import torch

from vllm_ds4_overlay.lab.rehearsal.journal import note
from vllm_ds4_overlay.plugin.hooks import Hooks

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.worker.gpu_worker import Worker
    from vllm.v1.worker.worker_base import WorkerWrapperBase

_WORKER = "vllm.v1.worker.gpu_worker"
_PHASES = {
    f"{_WORKER}:Worker.init_device": "Joining the ranks, and setting up the all-reduce",
    f"{_WORKER}:Worker.determine_available_memory": "Running the first forward pass",
    f"{_WORKER}:kernel_warmup": "Compiling and autotuning kernels",
    f"{_WORKER}:warmup_kernels": "Running vLLM's warm-up steps",
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner.capture_model": "Capturing CUDA graphs",
}
_COUNTS = ("kernels", "our_all_reduces", "nccl_all_reduces", "graphs")
_steps = itertools.count()
_step: dict[str, Any] = {}
HOOKS = Hooks(until="never: the rehearsal reports it")


def _phase(text: str, original: Callable[..., object], *args: object, **kwargs: object) -> object:
    note("phase", text=text)
    return original(*args, **kwargs)


for _target, _text in _PHASES.items():
    HOOKS.wrap(_target, reason="it shows progress")(partial(_phase, _text))


@HOOKS.wrap(
    "vllm.v1.executor.multiproc_executor:WorkerProc.handle_output",
    reason="the engine does not hear what a rank other than the first raises in a step",
)
def _failure(original: Callable[..., None], worker: object, output: object, *rest: int) -> None:
    if isinstance(output, Exception):
        note("failed")
    original(worker, output, *rest)


@HOOKS.wrap(
    "vllm.v1.executor.multiproc_executor:MultiprocExecutor._ensure_worker_termination",
    "vllm.v1.engine.utils:shutdown",
    reason="vLLM does not log what killed a process",
)
def _ends(
    original: Callable[..., None], processes: Sequence[BaseProcess], *args: object, **kwargs: object
) -> None:
    """Notes those that have ended before vLLM sends signals of its own.

    A dying process closes its pipes one by one, so the one that was noticed may need a moment.
    """
    ended = wait([process.sentinel for process in processes], timeout=1)
    for process in processes:
        if process.sentinel in ended:
            process.join()
        note("ended", name=process.name, status=process.exitcode or 0)
    original(processes, *args, **kwargs)


@HOOKS.wrap(
    f"{_WORKER}:Worker.compile_or_warm_up_model",
    reason="vLLM logs its memory figures rounded, and only for one rank",
)
def _memory(original: Callable[..., object], worker: "Worker") -> object:
    result = original(worker)
    free, _ = torch.cuda.mem_get_info()
    runner = worker.model_runner
    cache = getattr(runner, "extensible_kv_cache", None)
    if cache is not None:
        peak = max(cache.reserved_headroom_bytes, cache.torch_reserve_growth_bytes)
        held = worker.init_free_memory - free - cache.physical_bytes
    else:  # vLLM measures nothing beside a cache of a fixed size
        peak, held = (
            getattr(worker, "peak_activation_memory", None),
            getattr(worker, "total_consumed", None),
        )
    note(
        "memory",
        rank=worker.rank,
        budget_bytes=int(worker.requested_memory),
        weight_bytes=int(runner.model_memory_usage),
        other_bytes=held and held - int(runner.model_memory_usage),
        activation_bytes=peak,
    )
    return result


def _work_so_far() -> dict[str, int]:
    """The fields of `Work` in csrc/null_gpu/null_gpu.h."""
    fields = (*_COUNTS, "collectives")
    ctypes.CDLL(None).ds4_null_gpu_work(counts := (ctypes.c_int64 * len(fields))())
    return dict(zip(fields, counts, strict=True))


@HOOKS.wrap(
    "vllm.v1.worker.worker_base:WorkerWrapperBase.execute_model",
    reason="it counts each step's kernels and all-reduces",
)
def _next_step(
    original: Callable[..., object], worker: "WorkerWrapperBase", step: "SchedulerOutput"
) -> object:
    """A step's sampling and drafting come in later calls, so it ends when the next one begins."""
    now = _work_so_far()
    note(
        "collectives",
        group=worker.global_rank // worker.vllm_config.parallel_config.tensor_parallel_size,
        step=next(_steps),
        checksum=(now["our_all_reduces"], now["collectives"]),
    )
    if _step and _step["tokens"] and worker.global_rank == 0:
        start = _step.pop("start")
        note("step", **_step, **{name: now[name] - start[name] for name in _COUNTS})
    drafts = step.scheduled_spec_decode_tokens
    is_decode = not step.scheduled_new_reqs and all(
        count == 1 + len(drafts.get(name, ())) for name, count in step.num_scheduled_tokens.items()
    )
    _step.update(
        kind="decode" if is_decode else "prefill",
        requests=len(step.num_scheduled_tokens),
        tokens=step.total_num_scheduled_tokens,
        start=now,
    )
    return original(worker, step)

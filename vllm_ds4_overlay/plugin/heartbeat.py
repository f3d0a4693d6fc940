"""Counts steps in each worker and engine, and reports them to the supervisor from a thread.

A step only adds to two integers. The thread never touches the GPU: its beats show that the
process is alive, and the counts show whether it is getting anywhere.
"""

from __future__ import annotations

import contextlib
import json
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.base.heartbeat import BEAT_SECONDS, Beat, log_death
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.plugin.hooks import Hooks

if TYPE_CHECKING:
    from multiprocessing.popen_fork import Popen

    from vllm.config import VllmConfig
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.engine.core import EngineCoreProc
    from vllm.v1.executor.multiproc_executor import WorkerProc

# Other calls, such as sleeping or saving a profile, may take any time.
_STEP_CALLS = ("execute_model", "sample_tokens", "take_draft_token_ids", "execute_dummy_batch")
# With asynchronous scheduling a call returns while its kernels are still queued.
_STEPS_IN_FLIGHT = 4
_WORKER = "vllm.v1.executor.multiproc_executor:WorkerProc"
_ENGINE = "vllm.v1.engine.core:EngineCoreProc"
HOOKS = Hooks(until="vLLM reports each process's steps to the outside")


class Heartbeat:
    """Sends beats from a thread of its own, and watches the thread that makes it."""

    def __init__(
        self, rank: int | None, replica: int, world_size: int, check: Callable[[], None] | None
    ) -> None:
        self.begun = self.finished = 0
        self.tokens = deque([0], maxlen=_STEPS_IN_FLIGHT)
        self._identity, self._check = (rank, replica, world_size), check
        self._thread = threading.get_ident()
        self._address = "\0" + Variable.HEARTBEAT.text()
        threading.Thread(target=self._send_beats, name="ds4-heartbeat", daemon=True).start()

    def _send_beats(self) -> None:
        channel = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        channel.setblocking(False)
        moves, last_begun, last_stack = 0, 0, _stack(None)
        while True:
            finished, begun = self.finished, self.begun  # in this order, so finished <= begun
            long_step = finished < begun == last_begun
            stack = _stack(sys._current_frames().get(self._thread) if long_step else None)
            # A wait spins as hard as a compiler works, so CPU time cannot tell them apart.
            # But a wait stays on one line.
            moves += bool(stack) and (stack != last_stack or _compiling(stack))
            location = f"{stack[0][0].co_filename[-200:]}:{stack[0][1]}" if stack else ""
            counts = (begun, finished, max(self.tokens), moves)
            beat = Beat(*self._identity, *counts, location, self._failure())
            with contextlib.suppress(OSError):  # an agent that is behind or gone is not our fault
                channel.sendto(json.dumps(vars(beat)).encode(), self._address)
            last_begun, last_stack = begun, stack
            time.sleep(BEAT_SECONDS)

    def _failure(self) -> str:
        try:
            if self._check:
                self._check()
        except Ds4Error as error:
            return str(error)
        return ""


def _stack(frame: FrameType | None) -> list[tuple[CodeType, int]]:
    stack = []
    while frame is not None:
        stack.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    return stack


def _compiling(stack: list[tuple[CodeType, int]]) -> bool:
    """Whether the stack is in a compiler. Triton, TileLang and CuTe make long native calls."""
    return any(code.co_name.strip("_") == "compile" for code, _ in stack)


_heartbeat: Any = None


def _start(rank: int | None, config: VllmConfig, check: Callable[[], None] | None = None) -> None:
    global _heartbeat
    parallel = config.parallel_config
    _heartbeat = Heartbeat(rank, parallel.data_parallel_index, parallel.world_size_across_dp, check)


@HOOKS.wrap(
    f"{_WORKER}.worker_busy_loop",
    reason="under the supervisor, a rank beats from before its first step",
)
def _start_rank(original: Callable[..., object], worker: WorkerProc) -> object:
    from vllm.distributed import get_tp_group

    transport = getattr(get_tp_group().device_communicator, "transport", None)
    # vLLM only logs what a rank other than the first raises, so the thread asks for itself.
    _start(worker.rank, worker.worker.vllm_config, transport and transport.check)
    _count_steps(worker.worker)
    return original(worker)


def _count_steps(callee: Any) -> None:
    """Wraps the steps on the object where vLLM looks each call up by its name.

    Hooks on a class would miss a subclass's own methods, and count calls within a worker too.
    """
    for name in _STEP_CALLS:
        begin = _begin_forward if name == "execute_model" else _begin
        setattr(callee, name, partial(begin, getattr(callee, name)))


def _begin(call: Callable[..., object], *args: object, **kwargs: object) -> object:
    _heartbeat.begun += 1
    return call(*args, **kwargs)


def _begin_forward(call: Callable[..., object], scheduler_output: SchedulerOutput) -> object:
    _heartbeat.tokens.append(scheduler_output.total_num_scheduled_tokens)
    return _begin(call, scheduler_output)


@HOOKS.wrap(
    f"{_WORKER}._execute_worker_rpc",
    reason="from outside, a frozen rank looks idle and a long prefill looks frozen",
)
def _finish(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    """A step ends once its result has been sent, since sending it may wait for the GPU."""
    try:
        return original(*args, **kwargs)
    finally:
        _heartbeat.finished = _heartbeat.begun


@HOOKS.wrap(
    f"{_ENGINE}._process_input_queue", reason="/health also stays 200 when the engine is frozen"
)
def _start_engine(original: Callable[..., object], engine: EngineCoreProc) -> object:
    if _heartbeat is None:
        _start(None, engine.vllm_config)
    return original(engine)


@HOOKS.wrap(
    f"{_ENGINE}._process_engine_step",
    reason="a rank's call can return before its kernels run; the engine waits for the result",
)
def _engine_step(original: Callable[..., object], engine: EngineCoreProc) -> object:
    _heartbeat.begun += 1
    return _finish(original, engine)


@HOOKS.wrap(
    "multiprocessing.popen_fork:Popen.poll",
    reason="only its parent learns which signal ended a rank or the engine",
    until="vLLM waits for a dead process's status, and logs it",
)
def _reap(original: Callable[..., int | None], child: Popen, *args: int) -> int | None:
    was_running, status = child.returncode is None, original(child, *args)
    if was_running and status is not None and status < 0:
        log_death(child.pid, -status)
    return status

"""The beats of real threads, heard by a real agent's socket."""

import multiprocessing
import os
import select
import subprocess
import sys
import time
from collections import deque
from types import SimpleNamespace

import pytest

from tests.support.supervisor.harness import PATIENCE_S
from vllm_ds4_overlay.base.heartbeat import DEATH
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.plugin import heartbeat
from vllm_ds4_overlay.plugin.hooks import apply_all
from vllm_ds4_overlay.supervisor.heartbeats import HeartbeatReceiver

STEP = """
import hashlib, itertools, threading, time, types
from vllm_ds4_overlay.plugin import heartbeat

def compile():
    threading.Event().wait()

def call(batch):
    {body}

heartbeat._heartbeat = heartbeat.Heartbeat(0, 0, 1, None)
batch = types.SimpleNamespace(total_num_scheduled_tokens=77)
heartbeat._finish(heartbeat._begin_forward, call, batch)
"""
BODIES = {
    "a sleeping wait": ("threading.Event().wait()", False),
    "a polling wait": ("while True: time.sleep(0.05)", False),
    "a native spin": ("hashlib.pbkdf2_hmac('sha256', b'', b'', 2**31 - 1)", False),
    "a compiler in the process": ("compile()", True),
    "Python at work": ("for n in itertools.count(): exec('\\n' * n + 'time.sleep(.1)')", True),
}


@pytest.mark.parametrize("kind", BODIES)
def test_a_wait_makes_no_moves_and_work_does(kind):
    body, moving = BODIES[kind]
    receiver, moves = HeartbeatReceiver(), []
    command = [sys.executable, "-c", STEP.format(body=body)]
    with subprocess.Popen(
        command, env={**os.environ, Variable.HEARTBEAT: receiver.name}
    ) as process:
        try:
            while len(moves) < 3:
                assert select.select([receiver.socket], [], [], PATIENCE_S)[0]
                receiver.receive()
                [state] = receiver.poll()
                moves += [state.moves] if state.location else []
        finally:
            process.kill()
    assert (moves[2] > moves[1]) == moving
    assert (state.pid, state.begun, state.finished, state.tokens) == (process.pid, 1, 0, 77)


@pytest.fixture
def hooked():
    with apply_all(heartbeat.HOOKS):
        yield


def test_steps_are_counted_as_vllms_executor_sends_them_and_its_worker_takes_them(
    hooked, monkeypatch
):
    """Only the queue between the two, and the worker's own arithmetic, are left out."""
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor, WorkerProc
    from vllm.v1.worker.gpu_worker import Worker
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    beat, seen = SimpleNamespace(begun=0, finished=0, tokens=deque()), []
    monkeypatch.setattr(heartbeat, "_heartbeat", beat)
    rank = WorkerProc.__new__(WorkerProc)
    rank.rank, rank.worker = 0, WorkerWrapperBase()
    rank.worker.worker, rank.worker.mm_receiver_cache = Worker.__new__(Worker), None
    for name in (*heartbeat._STEP_CALLS, "sleep"):
        monkeypatch.setattr(Worker, name, lambda *_, name=name, **__: name)
    rank.handle_output = lambda output, _: seen.append((output, beat.begun - beat.finished))
    heartbeat._count_steps(rank.worker)

    executor = MultiprocExecutor.__new__(MultiprocExecutor)
    answer = SimpleNamespace(dequeue=lambda **_: (10**6, WorkerProc.ResponseStatus.SUCCESS, None))
    vars(executor).update(
        rpc_broadcast_mq=SimpleNamespace(enqueue=rank._execute_worker_rpc),
        response_mqs=[answer],
        futures_queue=deque(),
        is_failed=False,
        output_rank=0,
        _next_rpc_id=0,
        kv_output_aggregator=None,
        ec_output_aggregator=None,
    )
    batch = SchedulerOutput.make_empty()
    batch.total_num_scheduled_tokens = 77
    executor.execute_model(batch)
    executor.sample_tokens(None)
    executor.take_draft_token_ids()
    executor.execute_dummy_batch()
    executor.collective_rpc("sleep")
    assert seen == [*((name, 1) for name in heartbeat._STEP_CALLS), ("sleep", 0)]
    assert (beat.begun, beat.finished, list(beat.tokens)) == (4, 4, [77])


def test_a_parent_names_the_signal_that_ended_its_child(hooked, capfd):
    child = multiprocessing.get_context("spawn").Process(target=time.sleep, args=[600])
    child.start()
    child.kill()
    child.join()
    assert not child.is_alive()
    said = [death[0] for death in DEATH.finditer(capfd.readouterr().err)]
    assert said == [f"vllm-ds4: pid {child.pid} was ended by signal 9 (SIGKILL)"]


def test_it_is_installed_only_under_the_supervisor(zygote):
    def is_installed():
        from vllm.plugins import load_general_plugins
        from vllm.v1.executor.multiproc_executor import WorkerProc

        load_general_plugins()
        return hasattr(WorkerProc.worker_busy_loop, "_ds4_hooks")

    assert not zygote.run(is_installed)
    assert zygote.run(is_installed, {Variable.HEARTBEAT: "name"})

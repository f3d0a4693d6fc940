"""What a GPU must show beyond the soak. No pytest here: scripts/gpu-checks runs these too.

    python -m tests.support.transport.scenarios SCENARIO LAUNCH_MODE RANKS

They also run on CPU ranks, which keeps them working between visits to a GPU.
"""

import os
import signal
import sys
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import torch

from tests.support.transport.on_ranks import first_outcomes, on_ranks
from vllm_ds4_overlay.transport import AllReduce, AllReduceError, AllReduceSettings
from vllm_ds4_overlay.transport.all_reduce import StockAllReduce
from vllm_ds4_overlay.transport.communicator import Communicator
from vllm_ds4_overlay.transport.cpu_backend import CpuBackend
from vllm_ds4_overlay.transport.routes import Route
from vllm_ds4_overlay.transport.selftest.batch import self_test
from vllm_ds4_overlay.transport.startup import backend_for, connect

STEP_CALLS = 86  # One decode step of DeepSeek V4 Flash.


def decode_rank(group, device, settings, share_a_gpu):
    """`AllReduce` as vLLM uses it: a warm-up that must be real, a capture, and fresh replays."""
    fallback = None
    if share_a_gpu:  # NCCL refuses that, and gloo cannot be captured, and so not timed.
        gloo = StockAllReduce(group.process_group, torch.device("cpu"))
        settings = replace(settings, min_size=65536, max_size=65536)

        def fallback(tensor):
            return gloo(tensor.cpu()).to(device)

    with AllReduce(group.process_group, device, settings=settings, fallback=fallback) as reducer:
        tensor = torch.ones(8, 4096, dtype=torch.bfloat16, device=device)
        result = torch.empty_like(tensor)

        def step():
            result.copy_(reducer.all_reduce(reducer.all_reduce(tensor) % 7))

        def check(value):
            assert (result == value * group.size % 7 * group.size).all(), (value, result)
            reducer.check()

        step()
        check(1)
        replay = backend_for(device).record(step)
        reducer.serving()
        for value in range(2, 12):
            tensor.fill_(value)
            (replay if value % 3 else step)()
            check(value)
        del replay  # NCCL cannot shut down while a graph holds its kernels.
        return reducer.describe()


def decode(on, world, settings):
    (line,) = set(on_ranks(decode_rank, world, on, settings=settings, share_a_gpu=on == "one-gpu"))
    assert "failed" not in line and (on == "gpus" or "-shot" in line), line
    return line


def lose_peer_rank(group, device, settings, how):
    comm = connect(group, device, settings, num_channels=1)
    assert not comm.broken, comm.broken
    if not comm.placements:
        return f"skipped ({comm.notes()[0]})"
    tensor = torch.ones(4096, device=device)
    out = torch.zeros_like(tensor)
    routes = [Route(comm.placements[0], two_shot=call % 2 == 1) for call in range(STEP_CALLS)]
    replay = comm.backend.record(lambda: [comm.reduce(route, tensor, out) for route in routes])
    replay()
    assert (out == group.size).all()
    group.gather(None)
    if group.rank == 1:
        os.kill(os.getpid(), how)
    comm.health.set_timeout(2 if how == signal.SIGSTOP else 10**6)
    replay()
    assert comm.backend.drain(60), "the calls behind the failed one waited too"
    try:
        comm.health.check()
    except AllReduceError as error:
        assert error.peer == 1 and out.isnan().all(), (error, out)
        return str(error)
    raise AssertionError("the loss of rank 1 went unnoticed")


def lose_peer(on, world, settings, how):
    lines = []
    for placement in settings.placements if on != "cpu" else ["host"]:
        only = replace(settings, placements=(placement,))
        ended = world if how == signal.SIGKILL else world - 1
        outcomes = first_outcomes(ended, lose_peer_rank, world, on, settings=only, how=how)
        survivors = [outcome for rank, outcome in outcomes.items() if rank != 1]
        assert survivors and all(isinstance(outcome, str) for outcome in survivors), outcomes
        lines.append(f"{placement}: {survivors[0]}")
    return "\n".join(lines)


class CapturingCpuBackend(CpuBackend):
    """Replays launches as a graph does, with the tags that they had when they were captured."""

    def record(self, work):
        launches = []
        with patch.object(self, "launch", lambda *launch: launches.append(launch)):
            work()
        return lambda: [self.launch(*launch) for launch in launches]


def among_cpus_rank(group, device, cpu_backend):
    if group.rank:
        backend = cpu_backend()
    else:
        backend = CapturingCpuBackend() if device.type == "cpu" else backend_for(device)
    for name in ("export", "attach"):  # Even the push placement lives in host memory here.
        setattr(backend, name, partial(getattr(CpuBackend, name), backend))
    comm = Communicator(group, backend, 256 * 1024, 1)
    comm.health.set_timeout(120)
    for placement in ("push", "host"):
        comm.open(placement)
        self_test(comm, placement)
    comm.close()


def among_cpus(on, world, settings, cpu_backend=CapturingCpuBackend):
    """Only rank 0 is on the GPU: the form that compute-sanitizer, which serialises, can run."""
    on_ranks(among_cpus_rank, world, on, cpu_backend=cpu_backend)
    return "the GPU and the CPUs agree on every bit" if on != "cpu" else "passed"


SCENARIOS = {
    "decode": decode,
    "killed-peer": partial(lose_peer, how=signal.SIGKILL),
    "frozen-peer": partial(lose_peer, how=signal.SIGSTOP),
    "among-cpus": among_cpus,
}

if __name__ == "__main__":
    name, mode, ranks = sys.argv[1:]
    print(SCENARIOS[name](mode, int(ranks), AllReduceSettings.from_env()))

"""Starts the ranks of a soak or a benchmark, and leaves none of them behind."""

import multiprocessing
import os
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from vllm_ds4_overlay.base.errors import BadInputError, Ds4Error
from vllm_ds4_overlay.transport.bootstrap import BootstrapGroup, GlooGroup
from vllm_ds4_overlay.transport.tools import LAUNCH_MODES, LaunchMode

type Job[T] = Callable[[BootstrapGroup, torch.device], T]
_GRACE_SECONDS = 5  # A rank that is stuck in the driver may never end, even when it is killed.


def require_gpus(mode: LaunchMode, world: int) -> None:
    needed = {"none": 0, "one": 1, "each": world}[mode.gpus]
    if needed and (found := torch.cuda.device_count()) < needed:
        raise BadInputError(
            f"too few GPUs for {world} {mode.summary}: found {found}, need {needed} "
            "(--on cpu needs none)"
        )


@dataclass
class ThreadGroup(BootstrapGroup):
    """Joins ranks that are threads of one process: the only way to share a GPU at full speed."""

    rank: int
    size: int
    barrier: threading.Barrier
    values: list[Any]

    def gather[T](self, value: T) -> list[T]:
        self.values[self.rank] = value
        self.barrier.wait()
        values = list(self.values)
        self.barrier.wait()
        return values


def run_ranks[T](job: Job[T], world: int, on: str = "cpu", timeout: float = 600) -> list[T]:
    """Runs `job`, which must pickle, and returns each rank's result. An error ends all ranks."""
    results = {}
    with closing(outcomes(job, world, on, timeout)) as arriving:
        for rank, outcome in arriving:
            if isinstance(outcome, Exception):
                raise outcome
            results[rank] = outcome
    return [results[rank] for rank in range(world)]


def outcomes(job: Job[Any], world: int, on: str, timeout: float) -> Generator[tuple[int, Any]]:
    """Yields each rank with its result or exception, as they end. Closing it kills the rest."""
    mode = LAUNCH_MODES[on]
    require_gpus(mode, world)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, getattr(job, "func", job).__module__])
    deadline = time.monotonic() + timeout
    processes, running = [], {}
    with tempfile.TemporaryDirectory(prefix="vllm-ds4-") as folder:
        try:
            for rank in range(1 if mode.threads else world):
                reader, writer = context.Pipe(duplex=False)
                spec = _RankSpec(mode, rank, world, Path(folder, "store"), dict(os.environ))
                processes.append(context.Process(target=_main, args=(job, spec, writer)))
                processes[-1].start()
                writer.close()
                running[reader] = rank
            while running:
                ready = wait(list(running), max(0, deadline - time.monotonic()))
                if not ready:
                    raise Ds4Error(f"the ranks did not finish within {timeout:g} s")
                for reader in [reader for reader in running if reader in ready]:
                    rank = running.pop(reader)
                    try:
                        with reader:
                            yield from reader.recv()
                    except EOFError:
                        processes[rank].join(_GRACE_SECONDS)
                        status = processes[rank].exitcode
                        yield rank, Ds4Error(f"rank {rank} died with status {status}")
            for process in processes:
                process.join(_GRACE_SECONDS)
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join(_GRACE_SECONDS)


class _RankSpec(NamedTuple):
    mode: LaunchMode
    rank: int
    world: int
    store: Path
    env: dict[str, str]


def _main(job: Job[Any], spec: _RankSpec, results: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears Ctrl-C, and ends the ranks.
    threading.Thread(target=_die_with_parent, daemon=True).start()
    os.dup2(2, 1)  # gloo and NCCL print to stdout, which belongs to the report.
    os.environ.clear()  # The fork server's is as old as its first job.
    os.environ.update({"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **spec.env})
    torch.set_num_threads(1)
    if spec.mode.threads:
        # Streams that share a hardware queue would wait for each other for ever.
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
        results.send(_run_threads(job, spec))
        return
    store = dist.FileStore(str(spec.store), spec.world)
    dist.init_process_group("gloo", store=store, rank=spec.rank, world_size=spec.world)
    assert dist.group.WORLD is not None
    results.send([_run_rank(job, GlooGroup(dist.group.WORLD), spec.mode)])


def _run_threads(job: Job[Any], spec: _RankSpec) -> list[tuple[int, Any]]:
    """Runs a thread for each rank. After one rank's error, a rank that is stuck is left out."""
    ended: SimpleQueue[tuple[int, Any]] = SimpleQueue()

    def run(group: ThreadGroup) -> None:
        ended.put(outcome := _run_rank(job, group, spec.mode))
        if isinstance(outcome[1], Exception):
            group.barrier.abort()

    barrier, values = threading.Barrier(spec.world), [None] * spec.world
    for rank in range(spec.world):
        group = ThreadGroup(rank, spec.world, barrier, values)
        threading.Thread(target=run, args=(group,), daemon=True).start()
    results: list[tuple[int, Any]] = []
    with suppress(Empty):
        while len(results) < spec.world:
            failed = any(isinstance(outcome, Exception) for _, outcome in results)
            results.append(ended.get(timeout=_GRACE_SECONDS if failed else None))
    return results


def _run_rank(job: Job[Any], group: BootstrapGroup, mode: LaunchMode) -> tuple[int, Any]:
    try:
        device = torch.device("cpu")
        if mode.gpus != "none":
            from vllm_ds4_overlay.transport.cuda_backend import new_stream

            device = torch.device("cuda", group.rank if mode.gpus == "each" else 0)
            torch.cuda.set_device(device)
            torch.cuda.set_stream(new_stream(device))
        return group.rank, job(group, device)
    except Ds4Error as error:
        return group.rank, error
    except Exception as error:  # A bug, which the parent raises again. It may not pickle.
        bug = RuntimeError(f"on rank {group.rank}, {type(error).__name__}: {error}")
        bug.add_note(traceback.format_exc())
        return group.rank, bug


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)

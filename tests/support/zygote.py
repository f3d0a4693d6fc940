"""Runs test code in real processes with real vLLM, forked from one that has imported it once."""

import gc
import multiprocessing
import os
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import wraps
from multiprocessing.connection import wait

import cloudpickle


class RankError(Exception):
    """Its text is the exception that a rank raised; the traceback is in its notes."""


@dataclass(frozen=True)
class Rank:
    number: int
    size: int
    rendezvous: str


class Zygote:
    """vLLM loads our plugin in each rank, when that first makes a config."""

    def __init__(self, simulated=True):
        self._simulated = simulated

    def __enter__(self):
        context = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(
            1, context, initializer=_simulate if self._simulated else None
        )
        return self

    def __exit__(self, *_):
        self._pool.shutdown()

    def prepare(self, function):
        """Runs in the zygote itself, which the first job starts with the current environment."""
        self._pool.submit(function).result()

    def on_ranks(self, size, function, env=None):
        """Returns function(rank) of each rank. If one raises, the others are ended."""
        job = self._pool.submit(_fork, size, cloudpickle.dumps(function), env or {})
        failure, results = job.result()
        if failure:
            error = RankError(failure[0])
            error.add_note(failure[1])
            raise error
        return [cloudpickle.loads(result) for result in results]

    def run(self, function, env=None):
        return self.on_ranks(1, lambda rank: function(), env)[0]


def _simulate():
    os.environ.update(DS4_SIM="sm120", DS4_ALLREDUCE="off", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    import torch
    import vllm.engine.arg_utils
    import vllm.entrypoints.cli.serve  # noqa: F401

    # isort: split
    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.model_executor.models import registry

    import vllm_ds4_overlay.lab.sim.worker  # noqa: F401
    from vllm_ds4_overlay.lab.sim.stand_ins import install

    install()
    get_quantization_config("fp8")  # it imports every method, which each rank would do again
    # On a cold cache, each rank would import all of vLLM once more for each model class.
    registry._run_in_subprocess = wraps(registry._run_in_subprocess)(lambda inspect: inspect())
    torch.set_num_threads(1)  # as in a simulated worker
    gc.freeze()


def _fork(size, function, env):
    context = multiprocessing.get_context("fork")
    results, pipes, processes = [None] * size, {}, []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for number in range(size):
                receiver, sender = context.Pipe(duplex=False)
                rank = Rank(number, size, f"file://{folder}/rendezvous")
                processes.append(context.Process(target=_rank, args=(rank, function, env, sender)))
                processes[-1].start()
                sender.close()
                pipes[receiver] = number
            while pipes:
                ready = wait(pipes, timeout=600)
                assert ready, "the ranks hang"
                failure, results[pipes.pop(ready[0])] = ready[0].recv()
                if failure:
                    return failure, None
            return None, results
        finally:
            for process in processes:
                process.kill()
                process.join()


def _rank(rank, function, env, pipe):
    os.environ.update(env)
    try:
        pipe.send((None, cloudpickle.dumps(cloudpickle.loads(function)(rank))))
    except BaseException as error:
        pipe.send(((f"{type(error).__name__}: {error}", traceback.format_exc()), None))
    multiprocessing.parent_process().join()  # a rank that left early would break its peers' groups

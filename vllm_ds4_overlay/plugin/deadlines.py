"""Time limits for the steps of a worker's start in which it waits for the other ranks.

NCCL has no limit of its own, and on a broken link its first call never returns.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.hardware.p2p import P2P_CURE
from vllm_ds4_overlay.plugin.hooks import Hooks
from vllm_ds4_overlay.transport.settings import AllReduceSettings

HOOKS = Hooks(until="vLLM limits its collectives at start-up")


@contextmanager
def deadline(step: str, warm_up: bool = False) -> Iterator[None]:
    """Ends the process when the time is up: a wait inside a driver cannot be interrupted."""
    settings = AllReduceSettings.from_env()
    seconds = settings.startup_timeout if warm_up else settings.connect_timeout
    variable = Variable.ALLREDUCE_STARTUP_TIMEOUT if warm_up else Variable.ALLREDUCE_CONNECT_TIMEOUT

    def give_up() -> None:
        print(
            f"TimeoutError: {step} took more than {seconds:g} s. If kernels were still being "
            f"compiled, raise {variable}. If not, and no other rank has failed, a link is broken: "
            f"{P2P_CURE}, and run vllm-ds4 doctor.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@HOOKS.wrap(
    "vllm.distributed.device_communicators.cuda_communicator:CudaCommunicator.__init__",
    reason="NCCL's first call would wait for ever on a broken link",
)
def _connect(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    with deadline("connecting the GPUs"):
        return original(*args, **kwargs)


@HOOKS.wrap(
    "vllm.v1.worker.gpu_worker:Worker.determine_available_memory",
    "vllm.v1.worker.gpu_worker:Worker.compile_or_warm_up_model",
    reason="NCCL opens further connections in the first forward passes",
)
def _warm_up(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    with deadline("warming up the model", warm_up=True):
        return original(*args, **kwargs)

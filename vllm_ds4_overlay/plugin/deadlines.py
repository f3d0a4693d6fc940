"""Time limits for the steps of a worker's start in which it waits for the other ranks.

NCCL has no limit of its own, and on a broken link its first call never returns.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.hardware.p2p import P2P_CURE
from vllm_ds4_overlay.plugin.hooks import Hook
from vllm_ds4_overlay.transport.settings import AllReduceSettings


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


def _limited(
    step: str, warm_up: bool, original: Callable[..., object], *args: object, **kwargs: object
) -> object:
    with deadline(step, warm_up):
        return original(*args, **kwargs)


_UNTIL = "vLLM limits its collectives at start-up"
HOOKS = (
    Hook(
        "vllm.distributed.device_communicators.cuda_communicator:CudaCommunicator.__init__",
        wrapper=partial(_limited, "connecting the GPUs", False),
        reason="NCCL's first call would wait for ever on a broken link",
        until=_UNTIL,
    ),
    *(
        Hook(
            f"vllm.v1.worker.gpu_worker:Worker.{method}",
            wrapper=partial(_limited, "warming up the model", True),
            reason="NCCL opens further connections in the first forward passes",
            until=_UNTIL,
        )
        for method in ("determine_available_memory", "compile_or_warm_up_model")
    ),
)

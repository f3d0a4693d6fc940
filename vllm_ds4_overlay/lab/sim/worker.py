"""vLLM's CPU worker around its GPU model runner, with the stand-ins installed."""

import contextlib
import gc
from typing import Any

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401  vLLM's placeholders for streams and events

# isort: split
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu_worker import Worker, _num_workspace_lanes
from vllm.v1.worker.workspace import init_workspace_manager

from vllm_ds4_overlay.lab.sim.stand_ins import install


class SimWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        install()
        gc.freeze()  # loading collects many times, and each would walk all of vLLM
        torch.set_num_threads(1)  # the ranks already outnumber the cores
        # CPUWorker's own would take each simulated GPU for a NUMA node, and bind memory to it.
        Worker.__init__(self, *args, **kwargs)

    def init_device(self) -> None:
        super().init_device()
        init_workspace_manager(self.device, 1, _num_workspace_lanes(self.vllm_config))

    def _maybe_get_memory_pool_context(self, tag: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

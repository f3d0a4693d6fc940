"""The worker of `vllm-ds4 demo --real`. Nothing imports it unless `--worker-cls` names it."""

import os
from typing import Any

from vllm.v1.worker.gpu_worker import Worker

from vllm_ds4_overlay.plugin.communicator import CallCounter


class OneGpuWorker(Worker, CallCounter):
    """Puts its rank on the first GPU. Ranks then take turns, so this is no way to serve."""

    def __init__(self, *, local_rank: int, **options: Any) -> None:
        # NCCL refuses two ranks on one GPU, unless they seem to be on different hosts.
        os.environ["NCCL_HOSTID"] = f"ds4-rank-{local_rank}"
        super().__init__(local_rank=0, **options)

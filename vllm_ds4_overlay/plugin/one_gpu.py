"""The worker of `vllm-ds4 demo --real`. Nothing imports it unless `--worker-cls` names it."""

import os

from vllm.v1.worker.gpu_worker import Worker


class OneGpuWorker(Worker):
    """Puts its rank on the first GPU. Ranks then take turns, so this is no way to serve."""

    def init_device(self) -> None:
        # NCCL refuses two ranks on one GPU, unless they seem to be on different hosts.
        os.environ["NCCL_HOSTID"] = f"ds4-rank-{self.rank}"
        self.local_rank = 0
        super().init_device()

"""vLLM's own way into a worker, on a host whose chips are made up. Run inside the zygote."""

from types import SimpleNamespace
from unittest import mock

from tests.support.builds import engine_config


def start_worker(folder, chips, rank, by_nvml=None, device_ids=None):
    """Whether the rank got as far as meeting the others. `chips` are in CUDA's order."""
    from vllm.platforms.interface import DeviceCapability, Platform
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    class Host(Platform):
        device_control_env_var = "CUDA_VISIBLE_DEVICES"

        def is_cuda(self):
            return True

        def get_device_capability(self, device_id=0):
            return DeviceCapability(*(by_nvml or chips)[device_id])

    wrapper, met = WorkerWrapperBase(), mock.Mock()
    wrapper.vllm_config = engine_config(folder, 2)
    wrapper.vllm_config.parallel_config.assigned_physical_gpu_ids = device_ids
    wrapper.worker = SimpleNamespace(local_rank=rank, init_device=met)
    cards = [SimpleNamespace(name="Card", major=major, minor=minor) for major, minor in chips]
    with (
        mock.patch("vllm.platforms.current_platform", Host()),
        mock.patch("torch.cuda.device_count", cards.__len__),
        mock.patch("torch.cuda.get_device_properties", cards.__getitem__),
    ):
        wrapper.init_device()
    return met.called

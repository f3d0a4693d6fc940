"""A CPU platform that calls itself out-of-tree, so that vLLM picks its NVIDIA model code."""

from typing import Any

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability, PlatformEnum

from vllm_ds4_overlay.sim.chips import current_chip
from vllm_ds4_overlay.units import MIB

_BLOCK_SIZE = 256  # what V4's attention backends ask for on a GPU
_KV_CACHE_BYTES = 128 * MIB  # ranks share one host, so a fraction of its memory means nothing


class SimPlatform(CpuPlatform):
    _enum = PlatformEnum.OOT

    def __init__(self) -> None:
        super().__init__()
        current_chip()

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> DeviceCapability:
        return DeviceCapability(*current_chip().capability)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode, CUDAGraphMode  # which imports the platform

        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        # CpuPlatform's own would turn off chunked prefill and prefix caching.
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "vllm_ds4_overlay.sim.worker.SimWorker"
        cache = vllm_config.cache_config
        cache.block_size = _BLOCK_SIZE
        cache.kv_cache_memory_bytes = cache.kv_cache_memory_bytes or _KV_CACHE_BYTES
        vllm_config.kernel_config.enable_jit_warmup = False
        vllm_config.compilation_config.cudagraph_capture_sizes = []

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        """The block size is set above."""

    @classmethod
    def import_kernels(cls) -> None:
        """The worker installs stand-ins instead."""

    @classmethod
    def use_custom_allreduce(cls) -> bool:
        return True

    @classmethod
    def current_stream(cls) -> Any:
        return torch.cuda.current_stream()  # in a worker, vLLM's placeholder for CPUs

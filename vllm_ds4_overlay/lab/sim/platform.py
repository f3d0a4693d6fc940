"""A CPU platform that calls itself out-of-tree, so that vLLM picks its NVIDIA model code."""

from typing import Any

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability, PlatformEnum

from vllm_ds4_overlay.base.units import MIB
from vllm_ds4_overlay.lab.sim.chips import current_chip

# What the attention backends ask for on these chips.
_BLOCK_SIZE, _BLOCK_SIZE_BY_MODEL_TYPE = 256, {"deepseek_v41": 64}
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
            vllm_config.parallel_config.worker_cls = "vllm_ds4_overlay.lab.sim.worker.SimWorker"
        cache = vllm_config.cache_config
        model_type = vllm_config.model_config and vllm_config.model_config.hf_config.model_type
        cache.block_size = _BLOCK_SIZE_BY_MODEL_TYPE.get(model_type, _BLOCK_SIZE)
        cache.kv_cache_memory_bytes = cache.kv_cache_memory_bytes or _KV_CACHE_BYTES
        vllm_config.kernel_config.enable_jit_warmup = False
        vllm_config.compilation_config.cudagraph_capture_sizes = []

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        """The block size is set above."""

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        """On CUDA, V4 and V4.1 get V4.1's quantization. vLLM gives any other platform V4's."""
        if parser is None:  # only once a config is made, since the import takes a second
            from vllm.model_executor.layers.quantization import register_quantization_config
            from vllm.models.deepseek_v41 import DeepseekV4FP8Config

            register_quantization_config(DeepseekV4FP8Config.get_name())(DeepseekV4FP8Config)

    @classmethod
    def get_accelerator_view_from_cpu_tensor(cls, cpu_tensor: torch.Tensor) -> torch.Tensor:
        return cpu_tensor

    @classmethod
    def import_kernels(cls) -> None:
        """The worker installs stand-ins instead."""

    @classmethod
    def use_custom_allreduce(cls) -> bool:
        return True

    @classmethod
    def current_stream(cls) -> Any:
        return torch.cuda.current_stream()  # in a worker, vLLM's placeholder for CPUs

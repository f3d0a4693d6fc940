"""vLLM's NVIDIA model classes on a CPU. This is the `vllm.platform_plugins` entry point."""

import os

from vllm_ds4_overlay.base.variables import Variable

# Triton reads its two when it is first imported, which is after vLLM asks for a platform.
_REQUIRED = {
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_DISABLE_SHARED_EXPERTS_STREAM": "1",
    "VLLM_USE_BREAKABLE_CUDAGRAPH": "0",
}


def register() -> str | None:
    if not Variable.SIM.text():
        return None
    os.environ.update(_REQUIRED)
    # With no CUDA context to protect, workers need not each import vLLM again.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    # A bad value is refused by the platform: vLLM would only log an error raised from here.
    return "vllm_ds4_overlay.lab.sim.platform.SimPlatform"

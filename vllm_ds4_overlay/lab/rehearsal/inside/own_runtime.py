"""`cuda.bindings.runtime` links its own copy of the CUDA runtime, which cannot be replaced.

That copy reaches the driver through a private interface. The calls that vLLM's libraries make
are answered here; any other shows in the report as `cuGetExportTable`.
"""

from collections.abc import Callable
from functools import partial

import torch
from cuda.bindings import runtime

from vllm_ds4_overlay.lab.rehearsal.build import RUNTIME
from vllm_ds4_overlay.plugin.hooks import Hooks

HOOKS = Hooks(until="cuda-bindings loads the runtime as a shared library")
_ANSWERS: dict[str, Callable[[], tuple[object, ...]]] = {
    "cudaGetDevice": lambda: (torch.cuda.current_device(),),
    "cudaGetDeviceCount": lambda: (torch.cuda.device_count(),),
    "cudaDeviceGetLimit": lambda: (1024,),  # a thread's stack, in bytes
    "cudaLibraryGetKernelCount": lambda: (0,),
    "cudaLibraryEnumerateKernels": lambda: ([],),
    "cudaDeviceSetLimit": tuple,
    "cudaGetLastError": tuple,
    "cudaLibraryUnload": tuple,
    "cudaSetDevice": tuple,
}


def _answer(name: str, _original: object, *_arguments: object) -> tuple[object, ...]:
    return runtime.cudaError_t.cudaSuccess, *_ANSWERS[name]()


for _name in _ANSWERS:
    HOOKS.wrap(
        f"cuda.bindings.runtime:{_name}",
        reason="it goes through a copy of the runtime that no preloaded library can replace",
    )(partial(_answer, _name))


@HOOKS.wrap(
    "flashinfer.comm.cuda_ipc:find_loaded_library",
    "vllm.distributed.device_communicators.cuda_wrapper:find_loaded_library",
    reason="it would take a real runtime, which torch and others open by its path",
    until="it opens the runtime by its name",
)
def _find_runtime(original: Callable[[str], str | None], name: str) -> str | None:
    return RUNTIME if name == "libcudart" else original(name)

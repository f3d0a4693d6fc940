"""One rank compiles a kernel while the others wait, and then find it in that compiler's cache.

FlashInfer's builds and Humming's lock by themselves. For DeepGEMM, see `rehearsal/deep_gemm.py`.
"""

import pickle
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import torch
from filelock import FileLock

from vllm_ds4_overlay.base.cache import built_once, digest
from vllm_ds4_overlay.lab.rehearsal.journal import note, shared_folder
from vllm_ds4_overlay.plugin.hooks import Hooks

_REASON = "all ranks would compile the same kernel at once"
_CUTE = "cutlass.base_dsl.compile_backend:CompilerBackend"
HOOKS = Hooks(until="that compiler locks its cache")


def _alone(*kernel: object) -> FileLock:
    return FileLock(shared_folder() / f"compile-{digest(*kernel)}.lock")


@HOOKS.wrap("triton.compiler:compile", reason=_REASON)
def _triton(
    original: Callable[..., object], source: Any, *args: object, **kwargs: object
) -> object:
    with _alone("triton", source if isinstance(source, str) else source.hash()):
        return original(source, *args, **kwargs)


def prepare_triton() -> None:
    from triton import knobs
    from triton.runtime.cache import triton_key

    def listener(*, metadata: dict[str, str], cache_hit: bool, **_: object) -> None:
        if not cache_hit:
            note("compiled", text=f"triton {metadata['name']} {metadata['hash'][:16]}")

    knobs.compilation.listener = listener
    triton_key()  # it hashes all of Triton, which each rank would do again


@HOOKS.wrap("tilelang.cache.kernel_cache:KernelCache.cached", reason=_REASON)
def _tilelang(
    original: Callable[..., object], cache: object, func: Any, *args: object, **kwargs: object
) -> object:
    with _alone("tilelang", func.script()):
        return original(cache, func, *args, **kwargs)


@HOOKS.wrap(
    "tilelang.cache.kernel_cache:KernelCache._save_kernel_to_disk",
    reason="the rehearsal counts compiled kernels",
    until="TileLang has a listener",
)
def _tilelang_miss(original: Callable[..., None], cache: object, key: str, *rest: object) -> None:
    note("compiled", text=f"tilelang {key[:16]}")
    original(cache, key, *rest)


@HOOKS.wrap(f"{_CUTE}.compile", reason=_REASON)
def _cute(original: Callable[..., object], backend: Any, job: Any) -> object:
    """`cute.compile` passes its own file cache by, so it is turned on here."""
    key = job.module_hash or backend._dsl.get_module_hash(job.module, job.function_name)
    with _alone("cute", key):
        return original(backend, replace(job, module_hash=key, cache_enabled=True))


@HOOKS.wrap(
    f"{_CUTE}._record_cache_miss",
    reason="the rehearsal counts compiled kernels",
    until="CuTe DSL has a listener",
)
def _cute_miss(original: Callable[..., None], backend: object, job: Any) -> None:
    note("compiled", text=f"cute {job.function_name[:60]} {job.module_hash[:16]}")
    original(backend, job)


@HOOKS.wrap("flashinfer.gemm:fp8_blockscale_gemm_sm90", reason=_REASON)
def _hopper_gemm(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    """It compiles inside its C++, where a hit in the cache cannot be told from a miss."""
    with _alone("fp8_blockscale_gemm_sm90"):
        return original(*args, **kwargs)


@HOOKS.wrap(
    "humming.tune:_get_heuristics_config",
    reason="all ranks would search for the same kernels",
    until="Humming keeps its choices on disk",
)
def _humming_choices(original: Callable[..., object], *arguments: object) -> object:
    """Humming searches a thousand batch sizes in Python, for each shape on each rank."""
    *layer, _device, in_test = arguments
    if layer[1] is not None:  # one batch size alone
        return original(*arguments)
    key = digest(layer, in_test, version("humming-kernels"), torch.cuda.get_device_name())
    with built_once(f"humming-{key}.pickle", lambda: pickle.dumps(original(*arguments))) as path:
        return pickle.loads(path.read_bytes())


@HOOKS.wrap(
    "flashinfer.experimental.b12x._lib.compiler:_current_device_ordinal",
    reason="b12x keeps a cache for each GPU, and the null GPUs are all alike",
    until="b12x shares kernels between cards of one kind",
)
def _first_gpu(_original: object) -> int:
    return 0

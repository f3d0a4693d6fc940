"""Leaves out the variants of kernels that vLLM compiles in case a later batch needs them.

That would take longer than all the rest. vLLM still works out which variants it wants, and every
kernel that a warm-up step, a graph or a request launches is compiled.
"""

import os
from collections.abc import Callable, Iterable

from vllm_ds4_overlay.plugin.hooks import Hook
from vllm_ds4_overlay.rehearsal import ALL_KERNELS


def _listed_only(original: Callable[..., None], kernel: object, keys: Iterable[object]) -> None:
    listed = list(keys)
    original(kernel, listed if os.environ.get(ALL_KERNELS) else [])


def _ends_only(original: Callable[..., list[int]], *args: object) -> list[int]:
    sizes = original(*args)
    return sizes if os.environ.get(ALL_KERNELS) else sorted({sizes[0], sizes[-1]})


_REASON, _UNTIL = "it compiles kernels that may never be launched", "never: it only saves time"
HOOKS = (
    *(
        Hook(
            f"{kernel}.compile_many",
            ("compile_keys",),
            wrapper=_listed_only,
            reason=_REASON,
            until=_UNTIL,
        )
        for kernel in (
            "vllm.model_executor.warmup.jit_warmup:VllmJitKernel",
            "vllm.model_executor.kernels.mhc.warmup:MHCPreNormKernel",
        )
    ),
    Hook(
        "vllm.model_executor.warmup.deep_gemm_warmup:_generate_optimal_warmup_m_values",
        wrapper=_ends_only,
        reason=_REASON,
        until=_UNTIL,
    ),
)

"""Leaves out the variants of kernels that vLLM compiles in case a later batch needs them.

That would take longer than all the rest. vLLM still works out which variants it wants, and every
kernel that a warm-up step, a graph or a request launches is compiled.
"""

import json
import os
from collections.abc import Callable, Iterable
from functools import cache
from typing import TYPE_CHECKING, Any

from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.plugin.hooks import Hook

if TYPE_CHECKING:
    from torch import Tensor


def _listed_only(original: Callable[..., None], kernel: object, keys: Iterable[object]) -> None:
    listed = list(keys)
    original(kernel, listed if os.environ.get(Variable.NULL_GPU_ALL_KERNELS) else [])


def _ends_only(original: Callable[..., list[int]], *args: object) -> list[int]:
    sizes = original(*args)
    return sizes if os.environ.get(Variable.NULL_GPU_ALL_KERNELS) else sorted({sizes[0], sizes[-1]})


def _this_batch_only(original: Callable[..., object], **call: Any) -> object:
    """Humming's table has a kernel for each range of rows, and compiles all at the first call."""
    table, rows = call.get("tuning_config"), call.get("valid_shape_m")
    if (
        rows
        and isinstance(table, str)
        and table.startswith("[")
        and not os.environ.get(Variable.NULL_GPU_ALL_KERNELS)
    ):
        call["tuning_config"] = _entry_for(table, rows)
    return original(**call)


@cache
def _entry_for(table: str, rows: int) -> str:
    entries = json.loads(table)
    kernel = next(kernel for above, up_to, kernel in entries if above < rows <= up_to)
    return json.dumps([[entries[0][0], entries[-1][1], kernel]])


def _first_expert_only(
    original: Callable[..., object], weight: "Tensor", *, out: "Tensor | None" = None, **sizes: Any
) -> object:
    """b12x repacks a layer's experts one by one, each into its row, with the same kernels."""
    return out if out is not None and out.storage_offset() else original(weight, out=out, **sizes)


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
    Hook(
        "flashinfer.experimental.b12x.moe._shared.kernels.w4a16.prepare:_repack_4bit_no_perm",
        ("out",),
        wrapper=_first_expert_only,
        reason="it repeats the same launches for each of a layer's experts",
        until=_UNTIL,
    ),
    Hook(
        "humming.ops:humming_gemm",
        ("tuning_config", "valid_shape_m"),
        wrapper=_this_batch_only,
        reason=_REASON,
        until=_UNTIL,
    ),
)

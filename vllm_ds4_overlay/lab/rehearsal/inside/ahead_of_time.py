"""Leaves out the variants of kernels that vLLM compiles in case a later batch needs them.

That would take longer than all the rest. vLLM still works out which variants it wants, and every
kernel that a warm-up step, a graph or a request launches is compiled.
"""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.plugin.hooks import Hooks

if TYPE_CHECKING:
    from torch import Tensor

_REASON = "it compiles kernels that may never be launched"
HOOKS = Hooks(until="never: it only saves time")


@HOOKS.wrap(
    "vllm.model_executor.warmup.jit_warmup:VllmJitKernel.compile_many",
    "vllm.model_executor.kernels.mhc.warmup:MHCPreNormKernel.compile_many",
    reason=_REASON,
)
def _listed_only(original: Callable[..., None], kernel: object, keys: Iterable[object]) -> None:
    listed = list(keys)
    original(kernel, listed if os.environ.get(Variable.NULL_GPU_ALL_KERNELS) else [])


@HOOKS.wrap(
    "vllm.model_executor.warmup.deep_gemm_warmup:_generate_optimal_warmup_m_values", reason=_REASON
)
def _ends_only(original: Callable[..., list[int]], *args: object) -> list[int]:
    sizes = original(*args)
    return sizes if os.environ.get(Variable.NULL_GPU_ALL_KERNELS) else sorted({sizes[0], sizes[-1]})


@HOOKS.wrap("humming.ops:humming_gemm", reason=_REASON)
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


@HOOKS.wrap(
    "flashinfer.experimental.b12x.moe._shared.kernels.w4a16.prepare:_repack_4bit_no_perm",
    reason="it repeats the same launches for each of a layer's experts",
)
def _first_expert_only(
    original: Callable[..., object], weight: "Tensor", *, out: "Tensor | None" = None, **sizes: Any
) -> object:
    """b12x repacks a layer's experts one by one, each into its row, with the same kernels."""
    return out if out is not None and out.storage_offset() else original(weight, out=out, **sizes)


@HOOKS.wrap(
    "flashinfer.jit.gemm.core:gen_jit_spec",
    reason="half of the MXFP8 library has FP16 output, and these models run in BF16",
    until="FlashInfer builds a library for each output type",
)
def _without_fp16(
    original: Callable[..., object],
    name: str,
    sources: Sequence[Path],
    *args: object,
    **flags: object,
) -> object:
    """As with the sources that `rehearsal/toolkit.py` empties, a call of one stops the launch."""
    kept = [path for path in sources if not Path(path).match("mxfp8_gemm_*_half_*.cu")]
    return original(name, kept, *args, **flags)

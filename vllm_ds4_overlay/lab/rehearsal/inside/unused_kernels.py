"""Leaves out kernels that take minutes to compile, and that no launch of ours calls.

As with the sources that `rehearsal/toolkit.py` empties, a call of one stops the launch by name.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

from vllm_ds4_overlay.plugin.hooks import Hook


def _without_fp16(
    original: Callable[..., object],
    name: str,
    sources: Sequence[Path],
    *args: object,
    **flags: object,
) -> object:
    kept = [path for path in sources if not Path(path).match("mxfp8_gemm_*_half_*.cu")]
    return original(name, kept, *args, **flags)


HOOKS = (
    Hook(
        "flashinfer.jit.gemm.core:gen_jit_spec",
        ("name", "sources"),
        wrapper=_without_fp16,
        reason="half of the MXFP8 library has FP16 output, and these models run in BF16",
        until="FlashInfer builds a library for each output type",
    ),
)

"""Makes Triton's interpreter round as a GPU does, and gives it the libdevice calls of vLLM.

It holds bf16 and FP8 values as raw integers, truncates when it casts to them, and does bf16
arithmetic on the raw bits.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter

_NARROW = {"bf16": (torch.bfloat16, torch.int16), "fp8e4nv": (torch.float8_e4m3fn, torch.uint8)}
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max


def install() -> None:
    builder = interpreter.InterpreterBuilder
    stock_binary_op, stock_patch = builder.binary_op, interpreter._patch_lang
    patched: set[int] = set()

    def cast(self: Any, source: Any, dtype: Any, rounding: Any = None) -> Any:
        return _handle(_values(source), dtype.scalar)

    def binary_op(self: Any, left: Any, right: Any, op: Callable[..., np.ndarray]) -> Any:
        if _name(left.dtype.scalar) != "bf16":
            return stock_binary_op(self, left, right, op)
        result = op(_values(left), _values(right))
        return _handle(result, tl.int1 if result.dtype == bool else tl.bfloat16)

    def patch_language(function: Any) -> Any:
        # Stock patches and restores triton.language around every call of a device function.
        if id(function.__globals__) not in patched:
            patched.add(id(function.__globals__))
            stock_patch(function)
        return interpreter._LangPatchScope()

    builder.cast_impl = builder.create_fp_to_fp = cast
    builder.binary_op = binary_op
    builder.get_bf16 = lambda self, value: _handle(np.array([value]), tl.bfloat16)
    interpreter._patch_lang = patch_language
    libdevice.log1p = lambda x: tl.tensor(_handle(np.log1p(_values(x.handle)), x.dtype), x.type)
    libdevice.isnan = lambda x: x != x
    np.seterr(all="ignore")  # Kernels compute NaN and infinity in lanes that they then mask out.
    # The overflow checks only report in debug mode, and cost a third of the time without it.
    running = interpreter.interpreter_builder
    running.options = replace(running.options, sanitize_overflow=False)


def _name(dtype: Any) -> str:
    return getattr(dtype, "name", "")


def _values(handle: Any) -> np.ndarray:
    if (narrow := _NARROW.get(_name(handle.dtype.scalar))) is None:
        return handle.data
    return torch.from_numpy(np.array(handle.data)).view(narrow[0]).float().numpy()


def _handle(values: np.ndarray, dtype: Any) -> Any:
    stored = interpreter._get_np_dtype(dtype)
    if (narrow := _NARROW.get(_name(dtype))) is None:
        return interpreter.TensorHandle(values.astype(stored), dtype)
    wide = torch.from_numpy(np.array(values, dtype=np.float32))
    if narrow[0] is torch.float8_e4m3fn:
        wide = wide.clamp(-_FP8_MAX, _FP8_MAX)  # a GPU saturates
    return interpreter.TensorHandle(wide.to(narrow[0]).view(narrow[1]).numpy().view(stored), dtype)

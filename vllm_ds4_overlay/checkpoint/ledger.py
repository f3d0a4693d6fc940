"""Checks a stream of checkpoint tensors against what the config says it must hold."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.sharding.tensors import TensorSpec

_NAMES_SHOWN = 4
# What a converted checkpoint may store in place of each released dtype.
_ACCEPTED = {
    "I8": ("I8", "U8"),
    "U8": ("I8", "U8"),
    "F8_E4M3": ("F8_E4M3",),
    "BF16": ("BF16", "F16", "F32"),
    "F32": ("BF16", "F16", "F32", "F8_E8M0"),
    "I64": ("I64", "I32"),
}
_SCALE_DTYPES = ("F8_E8M0", "U8", "BF16", "F16", "F32")  # the loader converts between them
# Conversion tools spell the released `.scale` as vLLM's parameters do; vLLM takes either.
_SCALE_ALIAS = re.compile(r"\.weight_scale(_inv)?$")
_EXPERT = re.compile(r"(?<=\.experts\.)\d+")


class Ledger:
    def __init__(self, specs: Iterable[TensorSpec]) -> None:
        self._specs = {spec.name: spec for spec in specs}
        self._seen: set[tuple[str, int | None]] = set()

    def enter(self, name: str, dtype: str, shape: Sequence[int]) -> tuple[TensorSpec, int | None]:
        """Checks and records one tensor. Returns its spec and the number of its routed expert."""
        key, expert = name, None
        if match := _EXPERT.search(name):
            key, expert = f"{name[: match.start()]}*{name[match.end() :]}", int(match[0])
        spec = self._specs.get(key) or self._specs.get(_SCALE_ALIAS.sub(".scale", key))
        if spec is None or (expert is not None and expert >= spec.experts):
            raise BadInputError(f"the checkpoint holds {name}, for which its config has no place")
        fits = tuple(shape) == spec.shape or (not spec.shape and math.prod(shape) == 1)
        if not fits or dtype not in (_SCALE_DTYPES if spec.is_scale else _ACCEPTED[spec.dtype]):
            raise BadInputError(
                f"the checkpoint's {name} is {dtype} {list(shape)}, "
                f"but its config calls for {spec.dtype} {list(spec.shape)}"
            )
        self._seen.add((spec.name, expert))
        return spec, expert

    def check_complete(self, needed: Callable[[TensorSpec], Iterable[int | None]]) -> None:
        """`needed` gives the experts that must have come, `[None]` for a tensor of no expert."""
        missing = [
            spec.name_for(expert)
            for spec in self._specs.values()
            for expert in needed(spec)
            if (spec.name, expert) not in self._seen
        ]
        if missing:
            raise BadInputError(
                f"the checkpoint lacks {some_names(missing)}; check that its download is whole"
            )


def some_names(names: Collection[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(sorted(names)[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def inexact_scale(name: str) -> str:
    return (
        f"{name} holds scales that are no powers of two, and beside FP4 experts vLLM would round "
        "them to E8M0; use a checkpoint that was quantized with E8M0 scales"
    )

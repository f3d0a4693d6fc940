"""Checks a stream of checkpoint tensors against what the config says it must hold."""

import re
from collections.abc import Callable, Collection, Iterable

import torch

from vllm_ds4_overlay.checkpoint.dtypes import ACCEPTED_DTYPES
from vllm_ds4_overlay.errors import BadInputError
from vllm_ds4_overlay.plan.tensors import TensorSpec, parse_name

# Conversion tools spell the released `.scale` as vLLM's parameters do; vLLM takes either.
_SCALE_ALIAS = re.compile(r"\.weight_scale(_inv)?$")
_NAMES_SHOWN = 4


class Ledger:
    def __init__(self, specs: Iterable[TensorSpec]) -> None:
        self._specs = {spec.name: spec for spec in specs}
        self._seen: set[tuple[str, int | None]] = set()

    def enter(self, name: str, tensor: torch.Tensor) -> tuple[TensorSpec, int | None]:
        """Check and record one tensor. Returns its spec and the number of its routed expert."""
        key, expert = parse_name(name)
        spec = self._specs.get(key) or self._specs.get(_SCALE_ALIAS.sub(".scale", key))
        if spec is None or (expert is not None and expert >= spec.experts):
            raise BadInputError(f"the checkpoint holds {name}, for which its config has no place")
        if tensor.shape != spec.shape or tensor.dtype not in ACCEPTED_DTYPES[spec.dtype]:
            raise BadInputError(
                f"the checkpoint's {name} is {tensor.dtype} {list(tensor.shape)}, "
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

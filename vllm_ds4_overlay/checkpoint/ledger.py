"""Checks a stream of checkpoint tensors against what the config says it must hold."""

from collections.abc import Callable, Collection, Iterable, Sequence

from vllm_ds4_overlay.errors import BadInputError
from vllm_ds4_overlay.plan.tensors import Catalogue, TensorSpec

_NAMES_SHOWN = 4


class Ledger:
    def __init__(self, specs: Iterable[TensorSpec]) -> None:
        self._catalogue = Catalogue(specs)
        self._seen: set[tuple[str, int | None]] = set()

    def enter(self, name: str, dtype: str, shape: Sequence[int]) -> tuple[TensorSpec, int | None]:
        """Check and record one tensor. Returns its spec and the number of its routed expert."""
        spec, expert = self._catalogue.check(name, dtype, shape)
        self._seen.add((spec.name, expert))
        return spec, expert

    def check_complete(self, needed: Callable[[TensorSpec], Iterable[int | None]]) -> None:
        """`needed` gives the experts that must have come, `[None]` for a tensor of no expert."""
        missing = [
            spec.name_for(expert)
            for spec in self._catalogue.specs.values()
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

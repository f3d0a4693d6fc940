"""Compares the ways to split a model over given GPUs, and recommends one.

Every GPU of a tensor-parallel group works on each token, while pipeline stages take turns. So the
widest group that clearly fits is taken to be the fastest for one request.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.estimate.fit import LONG_CONTEXT, Budget, Estimate, estimate
from vllm_ds4_overlay.estimate.footprint import ShardingChoices

if TYPE_CHECKING:
    from vllm_ds4_overlay.models.base import Model


@dataclass(frozen=True)
class SplitEstimate:
    estimate: Estimate  # at the recommended split's settings
    longest_context: int | None  # that clearly fits with the same batch


@dataclass(frozen=True)
class Comparison:
    splits: tuple[SplitEstimate, ...]  # the widest tensor-parallel group first
    recommended: Estimate  # where nothing fits, the split that comes nearest
    without_draft: Estimate | None  # a wider split that would do as well


def compare_splits(
    model: "Model", sharding: ShardingChoices, budget: Budget, gpus: int, may_drop_draft: bool
) -> Comparison:
    """`sharding` gives all but the parallel sizes."""
    found = _each_split(model, sharding, budget, gpus)
    best, wider = max(found, key=_merit), None
    if may_drop_draft and sharding.drafting and (best.sharding.pp > 1 or _grade(best) < _GOOD):
        plain = _each_split(model, replace(sharding, drafting=False), budget, gpus)
        other = max(plain, key=_merit)
        if _grade(other) > _grade(best) or not other.fits:
            found, best = plain, other
        elif _merit(other) > _merit(best):
            wider = other
    same = _with_settings_of(best, budget)
    splits = (
        SplitEstimate(estimate(model, one.sharding, same), _longest(model, one.sharding, same))
        for one in found
    )
    return Comparison(tuple(splits), best, wider)


def at_equal_settings(found: Sequence[Estimate], budget: Budget) -> list[Estimate]:
    """The first that clearly fits gives its settings to those after it, which have more GPUs."""
    for count, first in enumerate(found, start=1):
        if first.fits_clearly:
            model, same = first.footprint.model, _with_settings_of(first, budget)
            return [*found[:count], *(estimate(model, one.sharding, same) for one in found[count:])]
    return list(found)


def _each_split(
    model: "Model", sharding: ShardingChoices, budget: Budget, gpus: int
) -> list[Estimate]:
    found, refusals = [], []
    for tp in (tp for tp in range(gpus, 0, -1) if gpus % tp == 0):
        try:
            found.append(estimate(model, replace(sharding, tp=tp, pp=gpus // tp), budget))
        except BadInputError as error:
            refusals.append(error)
    if not found:
        raise refusals[0]
    return found


_GOOD = 3


def _grade(found: Estimate) -> int:
    """From 0, which does not fit, to `_GOOD`, which clearly holds a long context."""
    long = min(LONG_CONTEXT, found.footprint.model.max_position_embeddings)
    is_long = found.fits_clearly and found.limits.max_model_len >= long
    return bool(found.fits) + found.fits_clearly + is_long


def _merit(found: Estimate) -> tuple[int, int, int]:
    return _grade(found), -found.short_bytes, found.sharding.tp


def _with_settings_of(found: Estimate, budget: Budget) -> Budget:
    limits = found.limits
    return replace(
        budget,
        max_batched=limits.max_batched,
        max_num_seqs=limits.max_num_seqs,
        max_model_len=limits.max_model_len,
    )


def _longest(model: "Model", sharding: ShardingChoices, budget: Budget) -> int | None:
    found = estimate(model, sharding, replace(budget, max_model_len=None))
    return found.limits.max_model_len if found.fits_clearly else None

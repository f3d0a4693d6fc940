"""Searches the ways to split a model over GPUs, and recommends one.

Every GPU of a tensor-parallel group works on each token, while pipeline stages take turns. So the
widest group that clearly fits is taken to be the fastest for one request.
"""

from dataclasses import dataclass, replace

from vllm_ds4_overlay.base.errors import BadInputError, NoPlanError
from vllm_ds4_overlay.estimate.fit import LONG_CONTEXT, Budget, Estimate, estimate
from vllm_ds4_overlay.estimate.footprint import ShardingChoices
from vllm_ds4_overlay.models.base import Model

_COMPARED_SIZES = range(2, 9)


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
    model: Model, sharding: ShardingChoices, budget: Budget, gpus: int, may_drop_draft: bool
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


def compare_sizes(
    model: Model, sharding: ShardingChoices, budget: Budget
) -> tuple[list[Estimate], list[int]]:
    """An estimate for each usual tensor-parallel size, and the sizes that have no plan.

    The first that clearly fits gives its settings to those after it, which have more GPUs.
    """
    sizes = [replace(sharding, tp=tp) for tp in _COMPARED_SIZES]
    found = _estimates(model, sizes, budget, NoPlanError)
    refused = sorted({*_COMPARED_SIZES} - {one.sharding.tp for one in found})
    for count, first in enumerate(found, start=1):
        if first.fits_clearly:
            same = _with_settings_of(first, budget)
            found[count:] = (estimate(model, one.sharding, same) for one in found[count:])
            break
    return found, refused


def _each_split(
    model: Model, sharding: ShardingChoices, budget: Budget, gpus: int
) -> list[Estimate]:
    splits = [replace(sharding, tp=tp, pp=gpus // tp) for tp in range(gpus, 0, -1) if not gpus % tp]
    return _estimates(model, splits, budget, BadInputError)


def _estimates(
    model: Model, choices: list[ShardingChoices], budget: Budget, refusal: type[BadInputError]
) -> list[Estimate]:
    """Of the choices that are not refused. If all are, it raises the first refusal."""
    found, refusals = [], []
    for sharding in choices:
        try:
            found.append(estimate(model, sharding, budget))
        except refusal as error:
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


def _longest(model: Model, sharding: ShardingChoices, budget: Budget) -> int | None:
    found = estimate(model, sharding, replace(budget, max_model_len=None))
    return found.limits.max_model_len if found.fits_clearly else None

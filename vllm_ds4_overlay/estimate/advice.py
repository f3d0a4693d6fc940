"""For a model that does not fit, the nearest things that clearly would."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.units import GIB, round_up
from vllm_ds4_overlay.estimate.fit import ERROR_BYTES, Budget, Estimate, estimate
from vllm_ds4_overlay.estimate.footprint import ShardingChoices
from vllm_ds4_overlay.hardware.backends import AUTO_BACKEND
from vllm_ds4_overlay.models.base import Model
from vllm_ds4_overlay.sharding.plan import Layout

_MOST_RANKS = 16


@dataclass(frozen=True)
class Alternative:
    change: str
    estimate: Estimate


def alternatives(model: Model, sharding: ShardingChoices, budget: Budget) -> list[Alternative]:
    """At most one of each: other settings, another split of these GPUs, more GPUs, larger GPUs."""
    searches = (_same_gpus, _other_split, _more_gpus, _larger_gpus)
    found = (_first_fit(model, search(model, sharding, budget)) for search in searches)
    return [alternative for alternative in found if alternative]


type _Trials = Iterator[tuple[str, ShardingChoices, Budget]]


def _first_fit(model: Model, trials: _Trials) -> Alternative | None:
    for change, sharding, budget in trials:
        if budget.cards and max(budget.cards) * sharding.tp * sharding.pp < model.routed_bytes:
            continue  # The experts alone do not fit, so an estimate would only take time.
        try:
            found = estimate(model, sharding, budget)
        except BadInputError:
            continue
        if found.fits_clearly:
            return Alternative(change, found)
    return None


def _savings(
    model: Model, sharding: ShardingChoices
) -> Iterator[tuple[list[str], ShardingChoices]]:
    """The fewest changes first, starting with none."""
    changes: dict[str, dict[str, Any]] = {}
    if (sharding.layout, sharding.backend) != (Layout.AUTO, AUTO_BACKEND):
        changes["rotated experts on vLLM's default kernels"] = {
            "layout": Layout.AUTO,
            "backend": AUTO_BACKEND,
            "draft_backend": None,
        }
    if sharding.drafting and model.draft:
        changes["no draft"] = {"drafting": False}
    for count in range(len(changes) + 1):
        for names in combinations(changes, count):
            fields = {key: value for name in names for key, value in changes[name].items()}
            yield list(names), replace(sharding, **fields)


def _same_gpus(model: Model, sharding: ShardingChoices, budget: Budget) -> _Trials:
    loose = Budget(budget.cards, reserve=budget.reserve, draft_tokens=budget.draft_tokens)
    if not budget.cards:  # then it is a fixed KV cache that is too small
        loose = Budget(kv_bytes=budget.kv_bytes)
    budgets = (budget, replace(loose, max_model_len=budget.max_model_len), loose)
    for names, leaner in _savings(model, sharding):
        for tried in dict.fromkeys(budgets):
            yield " and ".join(names) or "other settings", leaner, tried


def _other_split(model: Model, sharding: ShardingChoices, budget: Budget) -> _Trials:
    """Stages share nothing, while every rank of one stage holds its replicated tensors."""
    gpus = sharding.tp * sharding.pp
    if gpus <= _MOST_RANKS and len(budget.cards) in (1, gpus):
        for tp in (tp for tp in range(sharding.tp - 1, 0, -1) if gpus % tp == 0):
            split = replace(sharding, tp=tp, pp=gpus // tp)
            yield f"{split.shape} on the same GPUs", split, replace(budget, partition=None)


def _more_gpus(model: Model, sharding: ShardingChoices, budget: Budget) -> _Trials:
    if not budget.cards:
        return
    smallest = replace(budget, cards=(min(budget.cards),), partition=None)
    for tp in range(sharding.tp + 1, _MOST_RANKS + 1):
        for names, leaner in _savings(model, replace(sharding, tp=tp)):
            gpus = f"{_gpus(tp * sharding.pp, min(budget.cards))} ({leaner.shape})"
            yield " and ".join([gpus, *names]), leaner, smallest


def _larger_gpus(model: Model, sharding: ShardingChoices, budget: Budget) -> _Trials:
    if not budget.cards:
        return
    equal = replace(budget, cards=(min(budget.cards),))
    try:
        now = estimate(model, sharding, equal)
    except BadInputError:
        return
    lacking = int((now.short_bytes + ERROR_BYTES) / (budget.gpu_mem or 1)) + 1
    size = round_up(min(budget.cards) + lacking, GIB)
    yield _gpus(sharding.tp * sharding.pp, size), sharding, replace(budget, cards=(size,))


def _gpus(count: int, size: int) -> str:
    return f"{count} GPU{'s' * (count > 1)} of {round(size / GIB, 1):g} GiB"

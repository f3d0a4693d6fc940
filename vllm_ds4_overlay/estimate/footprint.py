"""What each GPU holds before it has a KV cache: weights and buffers, for any run of layers."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate
from operator import add

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.estimate.architectures import MEMORY_RULES
from vllm_ds4_overlay.estimate.host import HostTables
from vllm_ds4_overlay.estimate.kv_cache import KvCache
from vllm_ds4_overlay.estimate.pipeline import Pipeline
from vllm_ds4_overlay.estimate.weights import Weights
from vllm_ds4_overlay.hardware.backends import AUTO_BACKEND, find_backend, moe_backend_on
from vllm_ds4_overlay.hardware.cards import CARDS, USUAL_CHIP, Capability
from vllm_ds4_overlay.models.base import Model
from vllm_ds4_overlay.policy.architectures import LAUNCH_RULES
from vllm_ds4_overlay.policy.planned import check_plannable, judge_dividing_size
from vllm_ds4_overlay.policy.request import LaunchRequest
from vllm_ds4_overlay.sharding.plan import (
    ExpertLayout,
    Layout,
    Parallelism,
    ShardPlan,
    choose_layout,
)
from vllm_ds4_overlay.sharding.tensors import TensorSpec

_EMBEDDING, _HEAD, _DRAFT = "embedding", "head", "draft"
SHARE_HOST_MEMORY = {card.capability for card in CARDS.values() if card.integrated}


@dataclass(frozen=True)
class ShardingChoices:
    """The choices that decide which weights go where."""

    tp: int
    pp: int = 1
    drafting: bool = True  # with the checkpoint's draft, if it has one
    layout: Layout = Layout.AUTO
    backend: str = AUTO_BACKEND
    draft_backend: str | None = None
    autotune: bool = True
    chip: Capability = USUAL_CHIP

    @property
    def shape(self) -> str:
        return f"TP {self.tp}" + f" x PP {self.pp}" * (self.pp > 1)

    def moe_backend(self, named: str | None = None) -> str:
        """The target's, or the one named, with `auto` resolved."""
        return moe_backend_on(self.chip, named or self.backend)

    def request(self, model: Model, chip: Capability | None) -> LaunchRequest:
        """The launch that has these choices, and vLLM's defaults for all else."""
        return LaunchRequest(
            model.config,
            Parallelism(self.tp),
            env={},
            draft=model.draft if self.drafting else None,
            chip=chip,
            pipeline_parallel_size=self.pp,
            moe_backend=self.backend,
            draft_moe_backend=self.draft_backend,
        )


@dataclass(frozen=True, eq=False)
class Footprint:
    model: Model
    plan: ShardPlan
    draft: Draft | None
    pipeline: Pipeline
    kv_cache: KvCache
    _below: list[list[int]]  # for each rank, the bytes of all the layers below each layer
    _parts: dict[str, list[int]]

    def weight_bytes(self, layers: range) -> list[int]:
        """On each rank of the stage that holds these layers."""
        last = layers.stop == self.pipeline.layers
        parts = [_HEAD, _DRAFT] if last else []
        if layers.start == 0 or (last and self.draft):  # a draft embeds tokens on the last stage
            parts.append(_EMBEDDING)
        sizes = [below[layers.stop] - below[layers.start] for below in self._below]
        for part in parts:
            sizes = list(map(add, sizes, self._parts[part]))
        return sizes

    def draft_beside(self, layers: range) -> Draft | None:
        return self.draft if layers.stop == self.model.layers else None

    def buffer_bytes(self, layers: range, max_batched: int) -> int:
        rules = MEMORY_RULES[type(self.model)]
        return rules.buffer_bytes(self.model, layers, self.draft_beside(layers), max_batched)

    def block_bytes(self, layers: range) -> int:
        last = layers.stop == self.pipeline.layers
        stop = layers.stop + self.model.draft_stages * last
        return self.kv_cache.block_bytes(range(layers.start, stop))


def shard_plan(model: Model, sharding: ShardingChoices, backend: str | None = None) -> ShardPlan:
    """The target's plan, or with `backend` that of a draft on those kernels."""
    found = find_backend(sharding.moe_backend(backend))
    request = replace(sharding, drafting=True).request(model, sharding.chip)
    if is_needed := model.needs_plan(model.config, request.parallel):
        # The usual chip may only be assumed, so the start judges whether the backend suits it.
        known = None if sharding.chip == USUAL_CHIP else sharding.chip
        name = sharding.moe_backend(backend)
        check_plannable(replace(request, chip=known, moe_backend=name, draft=None), type(model))
    if is_needed or judge_dividing_size(request, model, sharding.layout)[0]:
        experts = choose_layout(sharding.layout, [found], autotune=sharding.autotune)
    else:
        alignment = LAUNCH_RULES[type(model)].stock_alignment(found, sharding.chip)
        experts = ExpertLayout(False, alignment, "vLLM divides this size by itself")
    return model.plan(request.parallel, experts)


@lru_cache(maxsize=64)
def footprint(model: Model, sharding: ShardingChoices) -> Footprint:
    plan, below = _target(model, replace(sharding, drafting=False))
    weights = _weights(model, sharding.tp, sharding.chip)
    draft = model.draft if sharding.drafting else None
    parts = {name: weights[name].on_ranks(plan) for name in (_EMBEDDING, _HEAD)}
    parts[_DRAFT] = [0] * sharding.tp
    if draft:
        if fault := model.draft_fault(model.config):
            raise BadInputError(fault)
        backend = sharding.draft_backend
        draft_plan = shard_plan(model, sharding, backend) if backend else plan
        parts[_DRAFT] = weights[_DRAFT].on_ranks(draft_plan)
    tapped = model.layers - min(model.draft_inputs) if draft is Draft.DSPARK else 1
    starts = MEMORY_RULES[type(model)].stage_starts(model)
    pipeline = Pipeline(model.layers, sharding.pp, tapped, starts)
    cache = _kv_cache(model, model.draft_stages if draft else 0, sharding.chip)
    return Footprint(model, plan, draft, pipeline, cache, below, parts)


@lru_cache(maxsize=64)
def _target(model: Model, sharding: ShardingChoices) -> tuple[ShardPlan, list[list[int]]]:
    """The plan, and `Footprint._below`."""
    plan, weights = shard_plan(model, sharding), _weights(model, sharding.tp, sharding.chip)
    by_layer = [weights[layer].on_ranks(plan) for layer in range(model.layers)]
    if sharding.chip in SHARE_HOST_MEMORY:
        for layer, sizes in enumerate(by_layer):
            tables = HostTables.of(model, sharding.tp, range(layer, layer + 1)).pinned
            sizes[:] = map(sum, zip(sizes, tables, strict=True))
    return plan, [list(accumulate(sizes, initial=0)) for sizes in zip(*by_layer, strict=True)]


@lru_cache(maxsize=16)
def _kv_cache(model: Model, draft_stages: int, chip: Capability) -> KvCache:
    return KvCache.of(MEMORY_RULES[type(model)].kv_caches(model, draft_stages, chip))


@lru_cache(maxsize=16)
def _weights(model: Model, tp: int, chip: Capability) -> dict[int | str, Weights]:
    """Most sizes widen the same tensors, and so share one summing."""
    specs = (*model.target_tensors, *model.draft_tensors, *model.foreign_tensors)
    share = MEMORY_RULES[type(model)].resident_share
    shares = ((spec.name, share(model, spec, tp, chip)) for spec in specs)
    return _summed(model, tuple(pair for pair in shares if pair[1] != 1))


@lru_cache(maxsize=16)
def _summed(model: Model, shares: tuple[tuple[str, float], ...]) -> dict[int | str, Weights]:
    specs: dict[int | str, list[TensorSpec]] = defaultdict(list, {_DRAFT: [*model.draft_tensors]})
    for spec in model.target_tensors:
        outside = _EMBEDDING if spec.name == model.TENSOR_NAMES.embedding else _HEAD
        specs[outside if spec.layer is None else spec.layer].append(spec)
    specs[_EMBEDDING] += model.foreign_tensors
    by_name = dict(shares)
    return {part: Weights.of(held, by_name) for part, held in specs.items()}

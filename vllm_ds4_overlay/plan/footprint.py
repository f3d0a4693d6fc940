"""What each GPU holds before it has a KV cache: weights and buffers, for any run of layers."""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

from vllm_ds4_overlay.errors import BadInputError
from vllm_ds4_overlay.hardware.cards import USUAL_CHIP, Capability, default_moe_backend
from vllm_ds4_overlay.plan.draft import check_draft_servable
from vllm_ds4_overlay.plan.geometry import Draft
from vllm_ds4_overlay.plan.kv_cache import KvCache
from vllm_ds4_overlay.plan.layout import ExpertLayout, Layout, choose_layout, find_backend
from vllm_ds4_overlay.plan.memory import Weights
from vllm_ds4_overlay.plan.model import Model
from vllm_ds4_overlay.plan.pipeline import Pipeline
from vllm_ds4_overlay.plan.shard_plan import Parallelism, ShardPlan, needs_plan
from vllm_ds4_overlay.plan.tensors import TensorSpec

AUTO_BACKEND = "auto"  # what vLLM picks for the chip
_EMBEDDING, _HEAD, _DRAFT = "embedding", "head", "draft"


@dataclass(frozen=True)
class Sharding:
    """The choices that decide which weights go where."""

    tp: int
    pp: int = 1
    drafting: bool = True  # with the checkpoint's draft, if it has one
    layout: Layout = Layout.AUTO
    backend: str = AUTO_BACKEND
    draft_backend: str | None = None
    autotune: bool = True
    chip: Capability = USUAL_CHIP

    def moe_backend(self, named: str | None = None) -> str:
        """The target's, or the one named, with `auto` resolved."""
        backend = named or self.backend
        return default_moe_backend(self.chip) if backend == AUTO_BACKEND else backend


@dataclass(frozen=True)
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
        return [
            below[layers.stop] - below[layers.start] + sum(self._parts[p][rank] for p in parts)
            for rank, below in enumerate(self._below)
        ]

    def buffer_bytes(self, layers: range, max_batched: int) -> int:
        """FP32 RoPE tables, the indexer's choices, and the hidden states that MTP reads."""
        model, g = self.model, self.model.geometry
        draft = self.draft if layers.stop == g.layers else None
        ratios = g.ratios[layers.start : layers.stop]
        tables = any(ratios) + bool(draft or not all(ratios))
        per_token = 4 * model.index_topk * (2 if draft else 1)
        per_token += 2 * g.streams * g.hidden * (draft is Draft.MTP)
        return tables * 4 * model.positions * model.rope_dim + per_token * max_batched

    def block_bytes(self, layers: range) -> int:
        last = layers.stop == self.pipeline.layers
        stop = layers.stop + self.model.geometry.draft_stages * last
        return self.kv_cache.block_bytes(range(layers.start, stop))


def shard_plan(model: Model, sharding: Sharding, backend: str | None = None) -> ShardPlan:
    parallel, found = Parallelism(sharding.tp), find_backend(sharding.moe_backend(backend))
    if needs_plan(model.config, parallel):
        experts = choose_layout(sharding.layout, [found], autotune=sharding.autotune)
    else:
        experts = ExpertLayout(False, found.alignment, "vLLM divides this size by itself")
    return ShardPlan(model.geometry, parallel, experts)


@lru_cache(maxsize=64)
def footprint(model: Model, sharding: Sharding) -> Footprint:
    g, plan, weights = model.geometry, shard_plan(model, sharding), _weights(model)
    draft = g.draft if sharding.drafting else None
    parts = {name: weights[name].on_ranks(plan) for name in (_EMBEDDING, _HEAD)}
    parts[_DRAFT] = [0] * sharding.tp
    if draft:
        check_draft_servable(g)
        draft_plan = shard_plan(model, sharding, sharding.draft_backend)
        parts[_DRAFT] = weights[_DRAFT].on_ranks(draft_plan)
    by_rank = zip(*(weights[layer].on_ranks(plan) for layer in range(g.layers)), strict=True)
    tapped = g.layers - min(model.dspark_layers) if draft is Draft.DSPARK else 1
    return Footprint(
        model,
        plan,
        draft,
        Pipeline(g.layers, sharding.pp, tapped),
        KvCache.of(model, g.draft_stages if draft else 0),
        [list(accumulate(sizes, initial=0)) for sizes in by_rank],
        parts,
    )


def can_draft(model: Model) -> bool:
    try:
        check_draft_servable(model.geometry)
    except BadInputError:
        return False
    return model.geometry.draft is not None


@lru_cache(maxsize=4)
def _weights(model: Model) -> dict[int | str, Weights]:
    specs: dict[int | str, list[TensorSpec]] = defaultdict(list, {_DRAFT: [*model.draft_tensors]})
    for spec in model.target_tensors:
        outside = _EMBEDDING if spec.name.startswith("embed.") else _HEAD
        specs[outside if spec.layer is None else spec.layer].append(spec)
    return {part: Weights.of(held) for part, held in specs.items()}

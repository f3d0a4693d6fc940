"""Bytes of weights on a rank: each tensor once, in checkpoint dtypes, padding included."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from vllm_ds4_overlay.plan.shard_plan import ShardPlan
from vllm_ds4_overlay.plan.shards import deal
from vllm_ds4_overlay.plan.tensors import DTYPE_BYTES, Split, TensorSpec


@dataclass(frozen=True)
class _Kind:
    """Tensors of one kind shrink alike under any plan."""

    split: Split | None
    layer: int
    per_expert: bool


@dataclass(frozen=True)
class Weights:
    """Tensors summed by kind, so that trying many plans costs little."""

    _bytes: dict[_Kind, int]  # of one stored entry along the split axis; of everything if unsplit

    @classmethod
    def of(cls, specs: Iterable[TensorSpec]) -> "Weights":
        sums: Counter[_Kind] = Counter()
        for spec in specs:
            entries = spec.shape[spec.split.axis] if spec.split else 1
            kind = _Kind(spec.split, spec.layer or 0, bool(spec.experts))
            sums[kind] += math.prod(spec.shape) // entries * DTYPE_BYTES[spec.dtype]
        return cls(sums)

    def on_ranks(self, plan: ShardPlan) -> list[int]:
        ranks, experts = plan.parallel.ranks, plan.geometry.experts
        held = [experts] * ranks
        if plan.parallel.expert_parallel:
            held = [shard.length for shard in deal(experts, 1, ranks, turn=0)]
        cuts = {(kind.split.dim, kind.layer) for kind in self._bytes if kind.split}
        shards = {cut: plan.shards(*cut) for cut in cuts}
        totals = [0] * ranks
        for kind, size in self._bytes.items():
            for rank in range(ranks):
                entries = 1
                if split := kind.split:
                    entries = split.unit.count(shards[split.dim, kind.layer][rank].allocated)
                totals[rank] += size * entries * (held[rank] if kind.per_expert else 1)
        return totals


def weight_bytes(plan: ShardPlan, specs: Iterable[TensorSpec], rank: int) -> int:
    return Weights.of(specs).on_ranks(plan)[rank]

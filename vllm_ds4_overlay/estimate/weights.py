"""Bytes of weights on a rank: each tensor once, in checkpoint dtypes, padding included."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from vllm_ds4_overlay.sharding.plan import ShardPlan
from vllm_ds4_overlay.sharding.shards import split_blocks
from vllm_ds4_overlay.sharding.storage import ELEMENT, StorageUnit
from vllm_ds4_overlay.sharding.tensors import TensorSpec


@dataclass(frozen=True)
class _Kind:
    """Tensors of one kind shrink alike under any plan."""

    dim: str | None
    unit: StorageUnit
    layer: int
    experts: int
    needs_heads: bool


@dataclass(frozen=True)
class Weights:
    """Tensors summed by kind, so that trying many plans costs little."""

    _bytes: dict[_Kind, int]  # of one stored entry along the split axis; of everything if unsplit

    @classmethod
    def of(cls, specs: Iterable[TensorSpec], shares: Mapping[str, float] = {}) -> "Weights":
        """`shares` gives, by a tensor's name, the bytes held for each stored one, if not 1."""
        sums: Counter[_Kind] = Counter()
        for spec in specs:
            entries = spec.shape[spec.split.axis] if spec.split else 1
            dim, unit = (spec.split.dim, spec.split.unit) if spec.split else (None, ELEMENT)
            kind = _Kind(dim, unit, spec.layer or 0, spec.experts, spec.needs_heads)
            sums[kind] += int(spec.nbytes // entries * shares.get(spec.name, 1))
        return cls(sums)

    def on_ranks(self, plan: ShardPlan) -> list[int]:
        ranks = plan.parallel.ranks
        totals = [0] * ranks
        for kind, size in self._bytes.items():
            entries, held = [1] * ranks, [kind.experts or 1] * ranks
            if kind.dim:
                entries = [kind.unit.count(s.allocated) for s in plan.shards(kind.dim, kind.layer)]
            if kind.experts and plan.parallel.expert_parallel:
                held = [shard.length for shard in split_blocks(kind.experts, 1, ranks, rotation=0)]
            for rank, attention_free in enumerate(plan.attention_free):
                if not (kind.needs_heads and attention_free):
                    totals[rank] += size * entries[rank] * held[rank]
        return totals

"""For each sharded dimension, layer and rank: a start, a real length and an allocated length."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from vllm_ds4_overlay.errors import BadInputError
from vllm_ds4_overlay.plan.geometry import Geometry
from vllm_ds4_overlay.plan.layout import ExpertLayout
from vllm_ds4_overlay.plan.shards import Shard, deal
from vllm_ds4_overlay.plan.storage import ELEMENT, NVFP4_SCALE_GROUP, SCALE_GROUP
from vllm_ds4_overlay.units import round_up

VOCAB_ALIGNMENT = 64  # what vLLM pads a whole vocabulary to; the plan keeps it for each rank
_PLAIN_ALIGNMENT = 32  # keeps rows of unquantized weights whole for vectorised kernels
_MAX_KERNEL_HEADS = 128  # the most that FlashMLA and FlashInfer take on one rank


class Dim(StrEnum):
    GROUPS = "output groups"
    HEADS = "heads"
    QUERY = "query width"
    GROUP_OUTPUT = "group output width"
    SHARED = "shared expert width"
    ROUTED = "routed expert width"
    VOCAB = "vocabulary"


@dataclass(frozen=True)
class Parallelism:
    """Ranks are numbered within the MoE group: `replica * tp + tensor-parallel rank`."""

    tp: int
    replicas: int = 1  # data-parallel x prefill-context-parallel size
    expert_parallel: bool = False  # ranks hold whole routed experts
    sequence_parallel: bool = False  # ranks hold the whole shared expert
    balanced: bool = False  # vLLM adds spare experts until their number divides

    @property
    def ranks(self) -> int:
        return self.tp * self.replicas


def needs_plan(config: Mapping[str, Any], parallel: Parallelism) -> bool:
    """Whether stock vLLM would refuse this size, or get it wrong.

    It reads only the sizes that are divided, so that a checkpoint with no Geometry (another
    quantization, say) still runs wherever stock vLLM runs it.
    """
    width = config["moe_intermediate_size"]
    quantized = config.get("quantization_config") or {}
    unit = ELEMENT  # vLLM copes by itself with a width that splits an FP8 block
    if quantized.get("weight_block_size") and config.get("expert_dtype", "fp4") == "fp4":
        unit = NVFP4_SCALE_GROUP if quantized.get("moe_quant_algo") else SCALE_GROUP
    remainders = [
        config["o_groups"] % parallel.tp,
        round_up(config["vocab_size"], VOCAB_ALIGNMENT) % parallel.tp,
        0 if quantized else width % parallel.tp,
        (0 if parallel.balanced else config["n_routed_experts"] % parallel.ranks)
        if parallel.expert_parallel
        else width % (parallel.ranks * unit.elements),
    ]
    return parallel.ranks > 1 and any(remainders)


@dataclass(frozen=True)
class ShardPlan:
    geometry: Geometry
    parallel: Parallelism
    experts: ExpertLayout = field(default_factory=ExpertLayout)

    def __post_init__(self) -> None:
        if self.parallel.ranks < 1:
            raise BadInputError(f"a plan needs at least one rank, not {self.parallel.ranks}")
        if (heads := self.shard(Dim.HEADS, 0).allocated) > _MAX_KERNEL_HEADS:
            raise BadInputError(
                f"TP {self.parallel.tp} leaves {heads} heads on a rank, and attention kernels "
                f"take at most {_MAX_KERNEL_HEADS}; use more ranks"
            )

    def splits(self, dim: Dim) -> bool:
        """False where every rank that holds the dimension holds all of it."""
        if dim is Dim.ROUTED:
            return not self.parallel.expert_parallel
        return not (dim is Dim.SHARED and self.parallel.sequence_parallel)

    def shards(self, dim: Dim, layer: int = 0) -> tuple[Shard, ...]:
        """One shard for each rank of the MoE group. Draft layers are numbered on from the last."""
        total, block = self._total_and_block(dim)
        if not self.splits(dim):
            return (Shard(0, total, total, total),) * self.parallel.ranks
        if dim is Dim.ROUTED:
            return deal(total, block, self.parallel.ranks, layer if self.experts.rotated else None)
        return deal(total, block, self.parallel.tp) * self.parallel.replicas

    def shard(self, dim: Dim, rank: int, layer: int = 0) -> Shard:
        return self.shards(dim, layer)[rank]

    def virtual(self, dim: Dim, rank: int = 0, layer: int = 0) -> int:
        """The size to build with, so that vLLM's even division gives this rank its allocation."""
        sharers = self.parallel.ranks if dim is Dim.ROUTED else self.parallel.tp
        return self.shard(dim, rank, layer).allocated * (sharers if self.splits(dim) else 1)

    def describe(self) -> str:
        """One line for the log: the virtual sizes, and each rank's real share in layer 0."""
        parts = [
            f"{dim} {self.shard(dim, 0).total} -> {self.virtual(dim)} ({self._shares(dim)})"
            for dim in (Dim.HEADS, Dim.GROUPS, Dim.SHARED, Dim.VOCAB)
            if self.splits(dim)
        ]
        routed = f"{self.experts} ({self._shares(Dim.ROUTED)}), because {self.experts.why}"
        whole = "whole, because of expert parallelism"
        parts.append(f"routed experts {routed if self.splits(Dim.ROUTED) else whole}")
        return f"TP {self.parallel.tp}: {'; '.join(parts)}"

    def _shares(self, dim: Dim) -> str:
        return "/".join(str(shard.length) for shard in self.shards(dim))

    def _total_and_block(self, dim: Dim) -> tuple[int, int]:
        g = self.geometry
        if dim is Dim.VOCAB:
            return g.vocab, VOCAB_ALIGNMENT
        if dim is Dim.SHARED:
            return g.shared_width, g.fp8_block or _PLAIN_ALIGNMENT
        if dim is Dim.ROUTED:
            return g.expert_width, math.lcm(self.experts.alignment, g.expert_unit)
        # Attention is dealt in whole output groups: wo_a mixes the heads of one group.
        per_group = {
            Dim.GROUPS: 1,
            Dim.HEADS: g.heads_per_group,
            Dim.QUERY: g.heads_per_group * g.head_dim,
            Dim.GROUP_OUTPUT: g.o_rank,
        }[dim]
        return g.groups * per_group, per_group

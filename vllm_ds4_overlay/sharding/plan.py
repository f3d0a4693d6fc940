"""For each sharded dimension, layer and rank: a start, a real length and an allocated length."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from functools import cached_property

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.hardware.backends import UNIVERSAL_ALIGNMENT, MoeBackend
from vllm_ds4_overlay.sharding.shards import Shard, split_blocks

# The dimensions that every model has. An architecture adds its own.
HEADS, VOCAB = "heads", "vocabulary"
SHARED, ROUTED = "shared expert width", "routed expert width"
VOCAB_ALIGNMENT = 64  # what vLLM pads a whole vocabulary to; the plan keeps it for each rank


class Group(Enum):
    """The ranks that divide a dimension among them."""

    TENSOR = auto()
    SHARED_EXPERT = auto()  # the same ranks, but each holds all of it under sequence parallelism
    ROUTED_EXPERTS = auto()  # the MoE group, but each holds all of it under expert parallelism
    EVEN_OR_WHOLE = auto()  # as TENSOR where the blocks divide evenly; otherwise each holds all


@dataclass(frozen=True)
class Dimension:
    total: int
    block: int  # a rank gets whole blocks
    group: Group = Group.TENSOR
    key: str = ""  # its name in `plan --json`; one that follows from another has none
    limit: int | None = None  # the most that kernels take on one rank
    droppable: bool = False  # a rank whose share is all padding can do without its layers


@dataclass(frozen=True)
class Parallelism:
    """Ranks are numbered within the MoE group: `replica * tp + tensor-parallel rank`."""

    tp: int
    replicas: int = 1  # data-parallel x prefill-context-parallel size
    expert_parallel: bool = False  # ranks hold whole routed experts
    sequence_parallel: bool = False  # ranks hold the whole shared expert
    balanced: bool = False  # vLLM adds spare experts until their number divides
    shares_kv: bool = False  # a KV connector may take a block from any rank

    @property
    def ranks(self) -> int:
        return self.tp * self.replicas


class Layout(StrEnum):
    AUTO = "auto"
    ROTATED = "rotated"
    PADDED = "padded"


@dataclass(frozen=True)
class ExpertLayout:
    rotated: bool = False
    alignment: int = UNIVERSAL_ALIGNMENT
    why: str = ""

    def __str__(self) -> str:
        return "rotated" if self.rotated else "padded"


def choose_layout(
    requested: Layout, backends: Sequence[MoeBackend], *, autotune: bool
) -> ExpertLayout:
    """One layout of the routed experts for ranks whose cards, and so backends, may differ."""
    decider = next((b for b in backends if not b.unequal_widths), backends[0])
    layout, why = requested, "DS4_LAYOUT says so"
    if requested is Layout.AUTO:
        layout = Layout.ROTATED if decider.unequal_widths else Layout.PADDED
        why = f"{decider.name} {decider.why}"
    if layout is Layout.PADDED:
        return ExpertLayout(False, math.lcm(*(b.alignment for b in backends)), why)
    for backend in backends:
        if backend.flashinfer and autotune:
            raise BadInputError(
                f"DS4_LAYOUT=rotated cannot be used with {backend.name}, which {backend.why}. "
                "Use DS4_LAYOUT=padded, or add --no-enable-flashinfer-autotune."
            )
    return ExpertLayout(True, UNIVERSAL_ALIGNMENT, why)


@dataclass(frozen=True)
class ShardPlan:
    dimensions: Mapping[str, Dimension]
    parallel: Parallelism
    experts: ExpertLayout = field(default_factory=ExpertLayout)
    attention_blocks: float = 0  # a layer's attention weights on one rank, in blocks of the experts

    def __post_init__(self) -> None:
        if self.parallel.ranks < 1:
            raise BadInputError(f"a plan needs at least one rank, not {self.parallel.ranks}")
        for name, dimension in self.dimensions.items():
            if dimension.limit and (size := self.shard(name, 0).allocated) > dimension.limit:
                raise BadInputError(
                    f"TP {self.parallel.tp} leaves {size} {name} on a rank, and kernels take at "
                    f"most {dimension.limit}; use more ranks"
                )

    @property
    def reported(self) -> dict[str, str]:
        """The dimensions that users are shown, by their keys."""
        return {dimension.key: name for name, dimension in self.dimensions.items() if dimension.key}

    @cached_property
    def attention_free(self) -> tuple[bool, ...]:
        """For each rank, whether it holds no attention, since all its heads would be padding.

        That makes room only where such ranks can take more of the routed experts. They leave
        their KV caches unwritten, so nothing outside the rank may read those.
        """
        rotates = self.experts.rotated and self.splits(ROUTED)
        drops = rotates and self.dimensions[HEADS].droppable and not self.parallel.shares_kv
        return tuple(drops and not shard.length for shard in self.shards(HEADS))

    def splits(self, dim: str) -> bool:
        """False where every rank that holds the dimension holds all of it."""
        group = (dimension := self.dimensions[dim]).group
        if group is Group.EVEN_OR_WHOLE:
            return dimension.total % (dimension.block * self.parallel.tp) == 0
        if group is Group.ROUTED_EXPERTS:
            return not self.parallel.expert_parallel
        return not (group is Group.SHARED_EXPERT and self.parallel.sequence_parallel)

    def shards(self, dim: str, layer: int = 0) -> tuple[Shard, ...]:
        """One shard for each rank of the MoE group. Draft layers are numbered on from the last."""
        dimension, parallel = self.dimensions[dim], self.parallel
        total, block = dimension.total, dimension.block
        if not self.splits(dim):
            return (Shard(0, total, total, total),) * parallel.ranks
        if dimension.group is not Group.ROUTED_EXPERTS:
            return split_blocks(total, block, parallel.tp) * parallel.replicas
        block = math.lcm(block, self.experts.alignment)
        if not self.experts.rotated:
            return split_blocks(total, block, parallel.ranks)
        loads = tuple(
            -self.attention_blocks * attention_free for attention_free in self.attention_free
        )
        return split_blocks(total, block, parallel.ranks, layer, loads)

    def shard(self, dim: str, rank: int, layer: int = 0) -> Shard:
        return self.shards(dim, layer)[rank]

    def virtual(self, dim: str, rank: int = 0, layer: int = 0) -> int:
        """The size to build with, so that vLLM's even division gives this rank its allocation."""
        is_routed = self.dimensions[dim].group is Group.ROUTED_EXPERTS
        sharers = self.parallel.ranks if is_routed else self.parallel.tp
        return self.shard(dim, rank, layer).allocated * (sharers if self.splits(dim) else 1)

    def describe(self) -> str:
        """One line for the log: the virtual sizes, and each rank's real share in layer 0."""
        parts = [
            f"{dim} {self.dimensions[dim].total} -> {self.virtual(dim)} ({self._shares(dim)})"
            for dim in self.reported.values()
            if dim != ROUTED and self.splits(dim)
        ]
        routed = f"{self.experts} ({self._shares(ROUTED)}), because {self.experts.why}"
        whole = "whole, because of expert parallelism"
        parts.append(f"routed experts {routed if self.splits(ROUTED) else whole}")
        if idle := [
            str(rank) for rank, attention_free in enumerate(self.attention_free) if attention_free
        ]:
            parts.append(f"no attention on rank{'s' * (len(idle) > 1)} {', '.join(idle)}")
        return f"TP {self.parallel.tp}: {'; '.join(parts)}"

    def _shares(self, dim: str) -> str:
        return "/".join(str(shard.length) for shard in self.shards(dim))

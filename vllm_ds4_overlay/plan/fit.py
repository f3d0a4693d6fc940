"""Whether a model fits given GPUs, and how many tokens of KV cache are left."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property

from vllm_ds4_overlay.errors import BadInputError
from vllm_ds4_overlay.plan.footprint import Footprint, Sharding, footprint
from vllm_ds4_overlay.plan.model import Model
from vllm_ds4_overlay.units import GIB, MIB

DEFAULT_GPU_MEM, DEFAULT_MAX_BATCHED = 0.92, 8192
# Settings that are left open are tried from the roomiest down, first for a long context.
_STEPS = (
    (DEFAULT_GPU_MEM, DEFAULT_MAX_BATCHED),
    (0.95, 8192),
    (0.95, 4096),
    (0.95, 2048),
    (0.97, 1024),
)
_LONG_CONTEXT, _SHORTEST_CONTEXT = 1 << 17, 1 << 13
# An allowance, not a measurement: see docs/planning.md.
_RESERVE_BYTES, _RESERVE_PER_ACTIVATION = GIB, 40


@dataclass(frozen=True)
class Budget:
    """`None` leaves a value to the planner."""

    cards: tuple[int, ...] = ()  # bytes of all GPUs alike, of each stage's, or of each GPU
    gpu_mem: float | None = None
    max_batched: int | None = None
    max_model_len: int | None = None
    kv_bytes: int | None = None  # a fixed KV cache on each GPU
    reserve: int | None = None  # for activations, CUDA graphs and communication buffers
    partition: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Gpu:
    stage: int
    rank: int  # within the stage
    weight_bytes: int
    buffer_bytes: int
    block_bytes: int
    card_bytes: int | None
    room_bytes: int | None  # for the KV cache; below 0 if even the rest does not fit


@dataclass(frozen=True)
class Estimate:
    sharding: Sharding
    footprint: Footprint
    stages: tuple[range, ...]
    gpus: tuple[Gpu, ...]
    gpu_mem: float
    max_batched: int
    max_model_len: int
    reserve: int
    kv_bytes: int | None

    @cached_property
    def request_blocks(self) -> int:
        # Asynchronous scheduling keeps one more batch in flight than there are stages.
        in_flight = self.max_batched * (len(self.stages) + 1)
        return self.footprint.kv_cache.request_blocks(self.max_model_len, in_flight)

    def request_bytes(self, gpu: Gpu) -> int:
        """The smallest KV cache that vLLM starts with: one request, and a block it holds back."""
        return (self.request_blocks + 1) * gpu.block_bytes

    @property
    def kv_blocks(self) -> int | None:
        rooms = [(self.kv_bytes or gpu.room_bytes, gpu.block_bytes) for gpu in self.gpus]
        return min((max(0, room) // size for room, size in rooms if room is not None), default=None)

    @property
    def kv_tokens(self) -> int | None:
        """As vLLM's log counts them: the requests of full length that fit, times that length."""
        blocks = self.kv_blocks
        return None if blocks is None else int(blocks / self.request_blocks * self.max_model_len)

    @property
    def kv_short_bytes(self) -> int:
        """How far a fixed KV cache is from holding one request."""
        needed = max(map(self.request_bytes, self.gpus))
        return max(0, needed - self.kv_bytes) if self.kv_bytes else 0

    @property
    def short_bytes(self) -> int:
        """How much the tightest GPU lacks."""
        lacks = [
            max(self.kv_bytes or 0, self.request_bytes(gpu)) - gpu.room_bytes
            for gpu in self.gpus
            if gpu.room_bytes is not None
        ]
        return max([self.kv_short_bytes, *lacks])

    @property
    def fits(self) -> bool | None:
        """None where nothing is known of the memory."""
        return None if self.kv_blocks is None else self.short_bytes == 0


def estimate(model: Model, sharding: Sharding, budget: Budget) -> Estimate:
    """With the roomiest open settings that fit; if none does, with the leanest."""
    if (budget.max_model_len or 0) > model.positions:
        raise BadInputError(f"this model's longest sequence is {model.positions} tokens")
    at = cache(lambda gpu_mem, batched: _estimate(model, sharding, budget, gpu_mem, batched))
    for gpu_mem, batched, length in _settings(model, budget):
        found = replace(at(gpu_mem, batched), max_model_len=length)
        if found.fits is not False:
            break
    return found


def _settings(model: Model, budget: Budget) -> Iterator[tuple[float, int, int]]:
    for shortest in (_LONG_CONTEXT, _SHORTEST_CONTEXT):
        halved = [model.positions >> n for n in range(25) if model.positions >> n >= shortest]
        lengths = [budget.max_model_len] if budget.max_model_len else halved or [model.positions]
        for gpu_mem, batched in _STEPS:
            for length in lengths:
                yield budget.gpu_mem or gpu_mem, budget.max_batched or batched, length


def _estimate(
    model: Model, sharding: Sharding, budget: Budget, gpu_mem: float, batched: int
) -> Estimate:
    held, cards = footprint(model, sharding), _cards_by_stage(budget.cards, sharding)
    reserve = budget.reserve
    if reserve is None:
        reserve = _RESERVE_BYTES + _RESERVE_PER_ACTIVATION * batched * model.geometry.hidden

    @cache
    def taken(layers: range) -> list[int]:
        rest = reserve + held.buffer_bytes(layers, batched)
        return [rest + weights for weights in held.weight_bytes(layers)]

    def rooms(stage: int, layers: range) -> list[int]:
        pairs = zip(cards[stage], taken(layers), strict=True)
        return [int(card * gpu_mem) - size for card, size in pairs]

    counts = budget.partition or held.pipeline.best(lambda *stage: min(rooms(*stage)))
    stages = held.pipeline.ranges(counts)
    gpus = [
        Gpu(stage, rank, weights, buffers, block, card or None, room if card else None)
        for stage, layers in enumerate(stages)
        for buffers, block in [(held.buffer_bytes(layers, batched), held.block_bytes(layers))]
        for rank, (weights, card, room) in enumerate(
            zip(held.weight_bytes(layers), cards[stage], rooms(stage, layers), strict=True)
        )
    ]
    return Estimate(
        sharding,
        held,
        tuple(stages),
        tuple(gpus),
        gpu_mem,
        batched,
        model.positions,
        reserve,
        budget.kv_bytes,
    )


def _cards_by_stage(cards: tuple[int, ...], sharding: Sharding) -> list[tuple[int, ...]]:
    """Cards of unknown size count as 0, which ranks partitions as any equal size does."""
    tp, pp = sharding.tp, sharding.pp
    if min(cards, default=MIB) < MIB:
        raise BadInputError("a GPU's memory needs a unit, such as 96GiB")
    if len(cards) == tp * pp:
        return [cards[stage * tp : (stage + 1) * tp] for stage in range(pp)]
    if len(cards) <= 1:
        return [(cards or (0,)) * tp] * pp
    if len(cards) == pp:
        return [(card,) * tp for card in cards]
    raise BadInputError(
        f"{len(cards)} memory sizes for {tp * pp} GPUs: give one for all, or one for each GPU"
        + (f" or each of the {pp} stages" if pp > 1 else "")
    )

"""Whether a model fits given GPUs, and how many tokens of KV cache are left."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from operator import sub

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.units import GIB, MIB
from vllm_ds4_overlay.estimate.architectures import MEMORY_RULES
from vllm_ds4_overlay.estimate.footprint import Footprint, ShardingChoices, footprint
from vllm_ds4_overlay.estimate.workspaces import BatchLimits, Workspaces
from vllm_ds4_overlay.hardware.cards import CONTEXT_BYTES
from vllm_ds4_overlay.models.base import Model

# Batches that are left open are tried from the largest down, first for a long context.
_TOKENS_AND_SEQUENCES = ((8192, 64), (4096, 32), (2048, 16), (1024, 8), (512, 4))
LONG_CONTEXT, _SHORTEST_CONTEXT = 1 << 17, 1 << 13
_MOST_GRAPH_TOKENS = 512
_USER_TOKENS = 1 << 15  # the conversation by which users are counted
_TAKEN_BEFORE_START = CONTEXT_BYTES + 50 * MIB  # also cuBLAS's first workspace, and the all-reduce
_LEAST_MARGIN_BYTES, _MARGIN_OF_PEAK = GIB, 0.75  # vLLM leaves the larger of these free
# The estimate's own error, and what a rehearsal cannot count: NCCL, loaded kernels and graphs.
ERROR_BYTES = 512 * MIB

_StageCards = tuple[tuple[int, ...], ...]  # the bytes of each stage's GPUs


@dataclass(frozen=True)
class Budget:
    """`None` leaves a value to the planner."""

    cards: tuple[int, ...] = ()  # bytes of all GPUs alike, of each stage's, or of each GPU
    gpu_mem: float | None = None  # vLLM's default is all of it
    max_batched: int | None = None
    max_model_len: int | None = None
    kv_bytes: int | None = None  # a fixed KV cache on each GPU
    reserve: int | None = None  # replaces the estimate of workspaces and activations
    partition: tuple[int, ...] | None = None
    max_num_seqs: int | None = None
    draft_tokens: int | None = None
    graph_tokens: int | None = None


@dataclass(frozen=True)
class GpuMemory:
    stage: int
    rank: int  # within the stage
    weight_bytes: int
    buffer_bytes: int
    workspace_bytes: int
    activation_bytes: int
    block_bytes: int
    card_bytes: int | None
    room_bytes: int | None  # for the KV cache; below 0 if even the rest does not fit


@dataclass(frozen=True)
class Estimate:
    sharding: ShardingChoices
    footprint: Footprint
    stages: tuple[range, ...]
    gpus: tuple[GpuMemory, ...]
    gpu_mem: float | None
    limits: BatchLimits
    kv_bytes: int | None

    @cached_property
    def request_blocks(self) -> int:
        return self._blocks(self.limits.max_model_len, self.limits.max_batched)

    def _blocks(self, length: int, step_tokens: int) -> int:
        # Asynchronous scheduling keeps one more batch in flight than there are stages.
        return self.footprint.kv_cache.request_blocks(length, step_tokens * (len(self.stages) + 1))

    @property
    def user_tokens(self) -> int:
        return min(_USER_TOKENS, self.limits.max_model_len)

    @property
    def user_blocks(self) -> int:
        """What one more request costs while it decodes."""
        return self._blocks(self.user_tokens, 1 + self.limits.draft_tokens)

    @property
    def users(self) -> int | None:
        """How many such requests the cache holds. All prefills share one batch, so one counts."""
        if self.kv_blocks is None:
            return None
        left = self.kv_blocks - 1 - self._blocks(self.user_tokens, self.limits.max_batched)
        return max(0, 1 + left // self.user_blocks)

    def request_bytes(self, gpu: GpuMemory) -> int:
        """The smallest KV cache that vLLM starts with: one request, and a block it holds back."""
        return (self.request_blocks + 1) * gpu.block_bytes

    @property
    def kv_blocks(self) -> int | None:
        rooms = [(self.kv_bytes or gpu.room_bytes, gpu.block_bytes) for gpu in self.gpus]
        return min((max(0, room) // size for room, size in rooms if room is not None), default=None)

    @property
    def kv_tokens(self) -> int | None:
        """As vLLM's log counts them: the requests of full length that fit, times that length."""
        blocks, length = self.kv_blocks, self.limits.max_model_len
        return None if blocks is None else int(blocks / self.request_blocks * length)

    @property
    def kv_short_bytes(self) -> int:
        """How far a fixed KV cache is from holding one request."""
        needed = max(map(self.request_bytes, self.gpus))
        return max(0, needed - self.kv_bytes) if self.kv_bytes else 0

    @property
    def margin_bytes(self) -> int | None:
        """What the tightest GPU has beyond the least KV cache that will do; below 0 if it lacks."""
        margins = (
            gpu.room_bytes - max(self.kv_bytes or 0, self.request_bytes(gpu))
            for gpu in self.gpus
            if gpu.room_bytes is not None
        )
        return min(margins, default=None)

    @property
    def short_bytes(self) -> int:
        """How much the tightest GPU lacks."""
        return max(self.kv_short_bytes, -(self.margin_bytes or 0))

    @property
    def marginal(self) -> bool:
        """Whether the verdict could be the other one on a real GPU."""
        margin = self.margin_bytes
        return margin is not None and abs(margin) < ERROR_BYTES and not self.kv_short_bytes

    @property
    def fits(self) -> bool | None:
        """None where nothing is known of the memory."""
        return None if self.kv_blocks is None else self.short_bytes == 0

    @property
    def fits_clearly(self) -> bool:
        return bool(self.fits) and not self.marginal


def estimate(model: Model, sharding: ShardingChoices, budget: Budget) -> Estimate:
    """With the roomiest open settings that clearly fit; failing that, with the leanest."""
    if (budget.max_model_len or 0) > model.max_position_embeddings:
        raise BadInputError(
            f"this model's longest sequence is {model.max_position_embeddings} tokens"
        )
    held, cards = footprint(model, sharding), _cards_by_stage(budget.cards, sharding)

    def workspaces(layers: range, limits: BatchLimits) -> Workspaces:
        backends = sharding.moe_backend(), sharding.moe_backend(sharding.draft_backend)
        stage = held.plan, held.kv_cache, held.draft_beside(layers), layers
        return MEMORY_RULES[type(model)].workspaces(model, *stage, limits, sharding.chip, *backends)

    def at(limits: BatchLimits) -> Estimate:
        partition = budget.partition or _partition(held, cards, budget.gpu_mem, limits.max_batched)
        stages = tuple(held.pipeline.ranges(partition))
        gpus = [
            gpu
            for stage, layers in enumerate(stages)
            for gpu in _gpus(stage, cards[stage], held, workspaces(layers, limits), budget)
        ]
        return Estimate(
            sharding, held, stages, tuple(gpus), budget.gpu_mem, limits, budget.kv_bytes
        )

    def will_do(found: Estimate) -> bool:
        return found.fits is not False and not found.marginal

    settings = list(_settings(held, budget))
    if not will_do(leanest := at(settings[-1])):
        return leanest
    return next(filter(will_do, map(at, dict.fromkeys(settings))))


def _settings(held: Footprint, budget: Budget) -> Iterator[BatchLimits]:
    positions = held.model.max_position_embeddings
    drafted = (budget.draft_tokens or held.draft.usual_tokens) if held.draft else 0
    for shortest in (LONG_CONTEXT, _SHORTEST_CONTEXT):
        halved = [positions >> n for n in range(25) if positions >> n >= shortest]
        for tokens, sequences in _TOKENS_AND_SEQUENCES:
            tokens = budget.max_batched or max(tokens, budget.max_num_seqs or 0)
            sequences = budget.max_num_seqs or min(sequences, tokens)
            graph = budget.graph_tokens
            if graph is None:  # as vLLM chooses
                graph = min(2 * sequences * (1 + drafted), _MOST_GRAPH_TOKENS)
            for length in [budget.max_model_len] if budget.max_model_len else halved or [positions]:
                yield BatchLimits(length, tokens, sequences, drafted, min(graph, tokens))


@lru_cache(maxsize=64)
def _partition(
    held: Footprint, cards: _StageCards, gpu_mem: float | None, batched: int
) -> tuple[int, ...]:
    """Split by weights and buffers alone: the workspaces are nearly the same on every stage."""
    usable = [tuple(int(card * (gpu_mem or 1)) for card in sizes) for sizes in cards]

    @cache
    def room_on(sizes: tuple[int, ...], layers: range) -> int:
        return min(map(sub, sizes, held.weight_bytes(layers))) - held.buffer_bytes(layers, batched)

    return held.pipeline.best(lambda stage, layers: room_on(usable[stage], layers))


def _gpus(
    stage: int, cards: tuple[int, ...], held: Footprint, used: Workspaces, budget: Budget
) -> Iterator[GpuMemory]:
    """The room is as `measure_kv_cache_bytes` works it out in vLLM."""
    layers = used.layers
    buffers, block = held.buffer_bytes(layers, used.limits.max_batched), held.block_bytes(layers)
    workspaces, peak = used.held_bytes, used.peak_bytes
    if budget.reserve is not None:
        workspaces, peak = budget.reserve, 0
    margin = max(_LEAST_MARGIN_BYTES, int(_MARGIN_OF_PEAK * min(peak, used.allocated_peak_bytes)))
    for rank, (weights, card) in enumerate(zip(held.weight_bytes(layers), cards, strict=True)):
        usable = card - _TAKEN_BEFORE_START
        if not budget.kv_bytes:  # beside a fixed cache, vLLM keeps to no limit and no margin
            usable = min(int(card * (budget.gpu_mem or 1)), usable - margin)
        room = usable - weights - buffers - workspaces - peak if card else None
        yield GpuMemory(stage, rank, weights, buffers, workspaces, peak, block, card or None, room)


def _cards_by_stage(cards: tuple[int, ...], sharding: ShardingChoices) -> _StageCards:
    """Cards of unknown size count as 0, which ranks partitions as any equal size does."""
    tp, pp = sharding.tp, sharding.pp
    if min(cards, default=MIB) < MIB:
        raise BadInputError("a GPU's memory needs a unit, such as 96GiB")
    if len(cards) == tp * pp:
        return tuple(cards[stage * tp : (stage + 1) * tp] for stage in range(pp))
    if len(cards) <= 1:
        return ((cards or (0,)) * tp,) * pp
    if len(cards) == pp:
        return tuple((card,) * tp for card in cards)
    raise BadInputError(
        f"{len(cards)} memory sizes for {tp * pp} GPUs: give one for all, or one for each GPU"
        + (f" or each of the {pp} stages" if pp > 1 else "")
    )

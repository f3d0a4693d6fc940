"""How many blocks a request takes from vLLM's KV pool, and how large a block is.

A layer may have several caches. vLLM gathers them into groups, and each group draws whole blocks
from one pool; a block is as large as the largest group needs. A sliding window holds all the
tokens in flight, so a large batch costs as much as a long context.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass

from vllm_ds4_overlay.base.units import ceil_div, round_up
from vllm_ds4_overlay.models.decoder.model import Decoder

_PAGE_ALIGNMENT = 576


@dataclass(frozen=True)
class CachePolicy:
    block_size: int
    window: int | None  # None keeps the whole sequence
    is_ring: bool = False  # one block for each request, which it overwrites


@dataclass(frozen=True)
class LayerCache:
    layer: int
    policy: CachePolicy
    page_bytes: int

    @classmethod
    def aligned(cls, layer: int, policy: CachePolicy, page_bytes: int) -> "LayerCache":
        return cls(layer, policy, round_up(page_bytes, _PAGE_ALIGNMENT))


@dataclass(frozen=True)
class _Group:
    policy: CachePolicy
    pages: tuple[tuple[int, int], ...]  # the layer and the bytes of each cache


@dataclass(frozen=True)
class KvCache:
    groups: tuple[_Group, ...]

    @classmethod
    def of(cls, caches: Iterable[LayerCache]) -> "KvCache":
        layers: dict[CachePolicy, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for cache in caches:
            layers[cache.policy][cache.page_bytes].append(cache.layer)
        return cls(tuple(_grouped(layers)))

    def block_bytes(self, layers: Container[int]) -> int:
        """On a pipeline stage that holds these layers."""
        return max(sum(page for at, page in group.pages if at in layers) for group in self.groups)

    def table_entries(self, length: int) -> int:
        """In all the block tables of one request. A window's table spans the whole length too."""
        policies = (group.policy for group in self.groups)
        return sum(1 if one.is_ring else ceil_div(length, one.block_size) for one in policies)

    def groups_of(self, policy: CachePolicy) -> int:
        return sum(group.policy == policy for group in self.groups)

    def request_blocks(self, length: int, tokens_in_flight: int) -> int:
        blocks = 0
        for policy in (group.policy for group in self.groups):
            if policy.is_ring:
                blocks += 1
            elif policy.window is None:
                blocks += ceil_div(length, policy.block_size)
            else:  # a window seldom starts where a block does
                held = min(policy.window - 1 + tokens_in_flight, length)
                blocks += ceil_div(held, policy.block_size) + 1
        return blocks


def record_bytes(m: Decoder) -> int:
    """Of fp8_ds_mla: FP8 with a scale byte for every 64 values and one spare, and RoPE in BF16."""
    return m.head_dim + m.qk_rope_head_dim + m.head_dim // 64


def key_bytes(m: Decoder, mxfp4: bool = False) -> int:
    """Of the indexer: FP8 with an FP32 scale for every 128, or MXFP4."""
    return m.index_head_dim // (2 if mxfp4 else 1) + m.index_head_dim // 32


def _grouped(layers: dict[CachePolicy, dict[int, list[int]]]) -> Iterator[_Group]:
    """Caches of one policy stay together, unless they repeat evenly and are too many."""
    counts = {policy: {len(at) for at in pages.values()} for policy, pages in layers.items()}
    repeats = {policy: max(found) for policy, found in counts.items() if len(found) == 1}
    parts = dict.fromkeys(layers, 1)
    if fewest := max((n for policy, n in repeats.items() if len(layers[policy]) > 1), default=0):
        # The repeats in a group that leave the fewest places empty; on a tie, the larger.
        size = min(
            range(max(repeats.values()), fewest - 1, -1),
            key=lambda size: sum(-n % size for n in repeats.values()),
        )
        parts |= {policy: ceil_div(n, size) for policy, n in repeats.items()}
    # Rings, and windows that no pattern has split, are split so that they widen no block.
    fitted = [one for one in repeats if one.is_ring or (one.window and not fewest)]
    widths = [
        sum(page * ceil_div(len(at), parts[policy]) for page, at in pages.items())
        for policy, pages in layers.items()
        if policy not in fitted
    ]
    for policy in fitted if widths else ():
        each = max(1, max(widths) // max(layers[policy]))
        parts[policy] = max(parts[policy], ceil_div(repeats[policy], each))
    for policy, pages in layers.items():
        for part in range(step := parts[policy]):
            held = ((layer, page) for page, at in pages.items() for layer in at[part::step])
            yield _Group(policy, tuple(held))

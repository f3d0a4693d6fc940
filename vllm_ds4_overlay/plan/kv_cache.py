"""How many blocks a request takes from vLLM's KV pool, and how large a block is.

V4 has up to five caches in a layer. vLLM gathers them into groups, and each group draws whole
blocks from one pool; a block is as large as the largest group needs. The sliding windows hold all
the tokens in flight, so a large batch costs as much as a long context. The format is fp8_ds_mla.
"""

from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass

from vllm_ds4_overlay.plan.model import Model
from vllm_ds4_overlay.units import ceil_div, round_up

BLOCK_SIZE = 256
_WINDOW_BLOCK_SIZE = 64
_STATE_BLOCK_SIZES = {4: 4, 128: 8}  # of a compressor's unfinished sums, by ratio
_PAGE_ALIGNMENT = 576
_INDEXED_RATIO = 4


@dataclass(frozen=True)
class _Policy:
    block_size: int
    window: int | None  # None keeps the whole sequence


@dataclass(frozen=True)
class _Group:
    policy: _Policy
    pages: tuple[tuple[int, int], ...]  # the layer and the bytes of each cache


@dataclass(frozen=True)
class KvCache:
    groups: tuple[_Group, ...]

    @classmethod
    def of(cls, model: Model, draft_stages: int) -> "KvCache":
        layers: dict[_Policy, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for layer, ratio in enumerate([*model.geometry.ratios, *[0] * draft_stages]):
            for policy, page in _caches(model, ratio):
                layers[policy][round_up(page, _PAGE_ALIGNMENT)].append(layer)
        return cls(tuple(_grouped(layers)))

    def block_bytes(self, layers: Container[int]) -> int:
        """On a pipeline stage that holds these layers."""
        return max(sum(page for at, page in group.pages if at in layers) for group in self.groups)

    def table_entries(self, length: int) -> int:
        """In all the block tables of one request. A window's table spans the whole length too."""
        return sum(ceil_div(length, group.policy.block_size) for group in self.groups)

    def window_groups(self, window: int) -> int:
        return sum(group.policy == _Policy(_WINDOW_BLOCK_SIZE, window) for group in self.groups)

    def request_blocks(self, length: int, tokens_in_flight: int) -> int:
        blocks = 0
        for policy in (group.policy for group in self.groups):
            if policy.window is None:
                blocks += ceil_div(length, policy.block_size)
            else:  # a window seldom starts where a block does
                held = min(policy.window - 1 + tokens_in_flight, length)
                blocks += ceil_div(held, policy.block_size) + 1
        return blocks


def _caches(model: Model, ratio: int) -> Iterator[tuple[_Policy, int]]:
    g = model.geometry
    # FP8 with a scale byte for every 64 values (and one spare), and the RoPE part in BF16.
    entry = g.head_dim + model.rope_dim + g.head_dim // 64
    yield _Policy(_WINDOW_BLOCK_SIZE, model.window), _WINDOW_BLOCK_SIZE * entry
    if not ratio:
        return
    compressors, overlap = [(g.head_dim, entry)], 1
    if ratio == _INDEXED_RATIO:  # the indexer's keys are FP8 with an FP32 scale for every 128
        compressors.append((g.index_head_dim, g.index_head_dim + g.index_head_dim // 32))
        overlap = 2
    for width, size in compressors:
        yield _Policy(BLOCK_SIZE, None), BLOCK_SIZE // ratio * size
        tokens = _STATE_BLOCK_SIZES[ratio]  # each keeps a value and a score in FP32
        yield _Policy(tokens, overlap * ratio), tokens * 2 * overlap * width * 4


def _grouped(layers: dict[_Policy, dict[int, list[int]]]) -> Iterator[_Group]:
    """Caches of one policy stay together, unless they repeat evenly and are too many.

    vLLM groups otherwise for a model that compresses but has no indexed layer; no release is one.
    """
    counts = {policy: {len(at) for at in pages.values()} for policy, pages in layers.items()}
    repeats = {policy: max(found) for policy, found in counts.items() if len(found) == 1}
    fewest = max((n for policy, n in repeats.items() if len(layers[policy]) > 1), default=1)
    # The number of repeats in a group that leaves the fewest places empty; on a tie, the larger.
    size = min(
        range(max(repeats.values()), fewest - 1, -1),
        key=lambda size: sum(-n % size for n in repeats.values()),
    )
    for policy, pages in layers.items():
        parts = ceil_div(repeats.get(policy, 1), size)
        for part in range(parts):
            held = ((layer, page) for page, at in pages.items() for layer in at[part::parts])
            yield _Group(policy, tuple(held))

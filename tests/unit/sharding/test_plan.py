from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.models import read_model
from vllm_ds4_overlay.models.decoder.model import GROUPS
from vllm_ds4_overlay.models.deepseek_v4.tiny import tiny_config
from vllm_ds4_overlay.sharding.plan import (
    HEADS,
    ROUTED,
    VOCAB,
    Dimension,
    ExpertLayout,
    Parallelism,
    ShardPlan,
)
from vllm_ds4_overlay.sharding.rows import split_rows
from vllm_ds4_overlay.sharding.shards import Shard, split_blocks
from vllm_ds4_overlay.sharding.storage import FP4_BYTE, SCALE_GROUP, fp8_block

FLASH_SIZES = read_model(tiny_config(vocab_size=129280)).dimensions


@pytest.mark.parametrize(
    ("tp", "heads", "groups", "vocab", "width_at_32", "width_at_128"),
    [
        (3, 72, 9, 129408, 2112, 2304),
        (5, 80, 10, 129280, 2080, 2560),
        (6, 96, 12, 129408, 2112, 2304),
        (7, 112, 14, 129472, 2240, 2688),
    ],
)
def test_virtual_sizes_of_flash(tp, heads, groups, vocab, width_at_32, width_at_128):
    plan = ShardPlan(FLASH_SIZES, Parallelism(tp))
    assert [plan.virtual(dim) for dim in (HEADS, GROUPS, VOCAB)] == [
        heads,
        groups,
        vocab,
    ]
    assert plan.virtual(ROUTED) == width_at_128
    assert replace(plan, experts=ExpertLayout(alignment=32)).virtual(ROUTED) == width_at_32


def test_offsets_are_converted_by_the_tensors_own_unit():
    shards = ShardPlan(FLASH_SIZES, Parallelism(3), ExpertLayout(alignment=32)).shards(ROUTED)
    assert [FP4_BYTE.stored(shard).start for shard in shards] == [0, 352, 704]
    assert [SCALE_GROUP.stored(shard).start for shard in shards] == [0, 22, 44]


@pytest.mark.parametrize("shard", [Shard(682, 682, 704, 2048), Shard(0, 704, 704, 2048)])
def test_a_range_that_would_split_a_unit_is_refused(shard):
    with pytest.raises(BadInputError, match="would split a FP8 block of 128"):
        fp8_block(128).stored(shard)


@given(st.integers(1, 64), st.integers(1, 24), st.integers(1, 70))
def test_rotation_evens_memory_out_to_within_a_block(blocks, ranks, layers):
    dealt = [split_blocks(blocks * 128, 128, ranks, turn) for turn in range(layers)]
    totals = [sum(layer[rank].length for layer in dealt) for rank in range(ranks)]
    assert max(totals) - min(totals) <= 128
    assert all(s.allocated == (s.length or 128) for layer in dealt for s in layer)


# The ranks, the spare blocks of a layer, the ranks with less else to hold, and how much less.
UNEVEN_LOADS = [
    (ranks, *rest)
    for ranks in range(2, 9)
    for rest in product(range(1, ranks), range(1, ranks), (0.01, 0.12))
]


@settings(max_examples=len(UNEVEN_LOADS))  # all, whatever constants Hypothesis finds in other tests
@given(st.sampled_from(UNEVEN_LOADS))
@example((4, 1, 3, 0.0703125))  # 1.039 blocks apart after 29 layers
def test_ranks_with_less_else_to_hold_get_more_blocks(case):
    """A rank may fall further behind than a block, while the others take their turns."""
    ranks, spare, lighter, load = case
    loads = (0,) * (ranks - lighter) + (-load,) * lighter
    blocks = np.zeros(ranks)
    for layer in range(46):
        lengths = [shard.length for shard in split_blocks(ranks + spare, 1, ranks, layer, loads)]
        assert sorted(lengths) == [1] * (ranks - spare) + [2] * spare
        blocks += lengths
        assert min(blocks[-lighter:]) >= max(blocks[:-lighter])
        assert np.ptp(blocks + (layer + 1) * np.array(loads)) <= 1 + (ranks - 1) * load


@given(
    st.lists(st.integers(0, 1000), min_size=1),
    st.lists(st.booleans(), max_size=7),
    st.integers(0, 7),
)
def test_rows_are_split_evenly_by_cost_over_the_ranks_that_take_any(costs, takers, place):
    takers.insert(place, True)
    counts = split_rows(np.array(costs), takers)
    assert sum(counts) == len(costs) and all(
        takes or not n for n, takes in zip(counts, takers, strict=True)
    )
    shares = map(sum, np.split(costs, np.cumsum(counts)[:-1]))
    assert max(shares) <= sum(costs) / sum(takers) + max(costs)


def test_experts_are_split_over_the_moe_group_and_attention_over_each_replica():
    plan = ShardPlan(FLASH_SIZES, Parallelism(3, replicas=2), ExpertLayout(rotated=True))
    assert [shard.length for shard in plan.shards(ROUTED)] == [384] * 4 + [256] * 2
    assert [shard.start for shard in plan.shards(HEADS)] == [0, 24, 48] * 2


def test_more_heads_than_any_kernel_takes_are_refused():
    with pytest.raises(BadInputError, match="leaves 256 heads on a rank"):
        ShardPlan(
            read_model(tiny_config(num_attention_heads=512, o_groups=4)).dimensions, Parallelism(3)
        )


def test_a_plan_needs_only_a_table_of_dimensions():
    plan = ShardPlan(
        {"rows": Dimension(100, 8), "columns": Dimension(6, 1, limit=2)}, Parallelism(3)
    )
    assert [(s.start, s.length, s.allocated) for s in plan.shards("rows")] == [
        (0, 40, 40),
        (40, 40, 40),
        (80, 20, 40),
    ]

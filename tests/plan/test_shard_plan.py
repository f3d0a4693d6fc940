from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import variants
from vllm_ds4_overlay.checkpoint.tiny_config import tiny_config
from vllm_ds4_overlay.errors import BadInputError
from vllm_ds4_overlay.plan.draft import draft_stages
from vllm_ds4_overlay.plan.geometry import Draft, Geometry
from vllm_ds4_overlay.plan.layout import ExpertLayout
from vllm_ds4_overlay.plan.shard_plan import Dim, Parallelism, ShardPlan, needs_plan
from vllm_ds4_overlay.plan.shards import Shard, deal
from vllm_ds4_overlay.plan.storage import FP4_BYTE, SCALE_GROUP, fp8_block

FLASH_SIZES = Geometry.from_config(tiny_config(vocab_size=129280))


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
    assert [plan.virtual(dim) for dim in (Dim.HEADS, Dim.GROUPS, Dim.VOCAB)] == [
        heads,
        groups,
        vocab,
    ]
    assert plan.virtual(Dim.ROUTED) == width_at_128
    assert replace(plan, experts=ExpertLayout(alignment=32)).virtual(Dim.ROUTED) == width_at_32


def test_offsets_are_converted_by_the_tensors_own_unit():
    shards = ShardPlan(FLASH_SIZES, Parallelism(3), ExpertLayout(alignment=32)).shards(Dim.ROUTED)
    assert [FP4_BYTE.stored(shard).start for shard in shards] == [0, 352, 704]
    assert [SCALE_GROUP.stored(shard).start for shard in shards] == [0, 22, 44]


@pytest.mark.parametrize("shard", [Shard(682, 682, 704, 2048), Shard(0, 704, 704, 2048)])
def test_a_range_that_would_split_a_unit_is_refused(shard):
    with pytest.raises(BadInputError, match="would split a FP8 block of 128"):
        fp8_block(128).stored(shard)


@given(st.integers(1, 64), st.integers(1, 24), st.integers(1, 70))
def test_rotation_evens_memory_out_to_within_a_block(blocks, ranks, layers):
    dealt = [deal(blocks * 128, 128, ranks, turn) for turn in range(layers)]
    totals = [sum(layer[rank].length for layer in dealt) for rank in range(ranks)]
    assert max(totals) - min(totals) <= 128
    assert all(s.allocated == (s.length or 128) for layer in dealt for s in layer)


def test_experts_are_dealt_over_the_moe_group_and_attention_over_each_replica():
    plan = ShardPlan(FLASH_SIZES, Parallelism(3, replicas=2), ExpertLayout(rotated=True))
    assert [shard.length for shard in plan.shards(Dim.ROUTED)] == [384] * 4 + [256] * 2
    assert [shard.start for shard in plan.shards(Dim.HEADS)] == [0, 24, 48] * 2


def test_more_heads_than_any_kernel_takes_are_refused():
    with pytest.raises(BadInputError, match="leaves 256 heads on a rank"):
        ShardPlan(replace(FLASH_SIZES, heads=512, groups=4), Parallelism(3))


@pytest.mark.parametrize(
    ("parallel", "config", "needed"),
    [
        *((Parallelism(tp), {}, tp not in (1, 2, 4, 8)) for tp in range(1, 17)),
        (Parallelism(16), variants.PRO, False),
        (Parallelism(2, replicas=3), {}, True),
        (Parallelism(1, replicas=3, expert_parallel=True), {}, True),
        (Parallelism(8, replicas=3, expert_parallel=True, balanced=True), {}, False),
        (Parallelism(2, replicas=2, expert_parallel=True), {}, False),
        (Parallelism(8), {"moe_intermediate_size": 1920}, True),  # 240 splits a scale group
        (Parallelism(4), {"quantization_config": {"quant_method": "other"}}, False),
    ],
)
def test_only_sizes_that_stock_vllm_gets_wrong_need_the_plan(parallel, config, needed):
    assert needs_plan(tiny_config(**config), parallel) is needed


def test_draft_stages_follow_the_target_and_are_uncompressed():
    config = tiny_config(Draft.DSPARK, num_hidden_layers=43, compress_ratios=[4] * 43)
    stages = draft_stages(Geometry.from_config(config))
    assert [(s.stage, s.layer, s.ratio) for s in stages] == [(0, 43, 1), (1, 44, 1), (2, 45, 1)]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"hidden_size": "256"}, "hidden_size must be a whole number"),
        ({"o_groups": 7}, "64 heads do not fill 7 o_groups"),
        ({"compress_ratios": [0, 4]}, "compress_ratios must give"),
        ({"compress_ratios": [0, 4, 8, 4]}, "compress_ratios must give"),
        ({"quantization_config": {"quant_method": "awq"}}, "'awq'.* no shard plan"),
        ({"architectures": ["DeepseekV41ForCausalLM"]}, "V4.1 is another architecture"),
        ({"architectures": ["LlamaForCausalLM"], "o_groups": None}, "not DeepSeek V4"),
    ],
)
def test_a_config_without_a_geometry_is_refused_by_its_cause(config, message):
    with pytest.raises(BadInputError, match=message):
        Geometry.from_config(tiny_config(**config))

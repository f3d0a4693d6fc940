"""Faults that have bitten people, planted in the running code: each must be caught."""

from dataclasses import replace

import pytest

from tests.support.rejoin import assert_rejoins, loaded_shards
from tests.support.zygote import RankError
from vllm_ds4_overlay.models.decoder.model import QUERY
from vllm_ds4_overlay.sharding.plan import HEADS, ROUTED
from vllm_ds4_overlay.sharding.tensors import Split, TensorSpec

PADDED_TO_64 = {"env": {"DS4_LAYOUT": "padded"}, "moe_backend": "triton"}


def misplace(dim, change):
    """Plants change(shard, rank) in the stored shards of one dimension."""

    def plant(_):
        right = TensorSpec.stored_shard

        def wrong(spec, plan, rank):
            shard = right(spec, plan, rank)
            return change(shard, rank) if shard and spec.split.dim == dim else shard

        TensorSpec.stored_shard = wrong

    return plant


def starting_at(shard, start, length):
    return replace(shard, start=start, length=min(length, shard.total - start))


def leave_padding_unwritten(_):
    import torch

    torch.Tensor.fill_ = lambda tensor, value: tensor


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (
            misplace(ROUTED, lambda s, rank: starting_at(s, rank * s.total * 3 // 8, s.length)),
            r"experts\.0\.w1\.\w+ does not rejoin",
        ),
        (
            misplace(ROUTED, lambda s, rank: starting_at(s, s.total // 3 * rank, s.total // 3)),
            r"experts\.0\.w1\.\w+ does not rejoin",
        ),
        (
            misplace(HEADS, lambda s, rank: replace(s, length=min(s.stop, 63) - s.start)),
            "attn_sink does not rejoin",
        ),
        (leave_padding_unwritten, "is not inert"),
    ],
    ids=["bytes 0/384/768 at width 704", "bytes 0/341/682", "sink 63 lost", "padding unwritten"],
)
def test_a_wrong_shard_does_not_rejoin(zygote, checkpoint, plant, symptom):
    ranks = loaded_shards(zygote, checkpoint(), 3, prepare=plant, **PADDED_TO_64)
    with pytest.raises(AssertionError, match=symptom):
        assert_rejoins(checkpoint(), ranks)


def shard_the_indexers_wq_b(_):
    from vllm_ds4_overlay.models.decoder import tensors

    right = tensors.matrix
    tensors.matrix = lambda g, name, rows, columns, split=None: right(
        g,
        name,
        rows,
        columns,
        Split(QUERY, 0, f"{name}.weight") if name.endswith("wq_b") else split,
    )


def leave_the_draft_without_the_plan(_):
    from vllm import ModelRegistry
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    ModelRegistry.models["DSparkDraftModel"] = ModelRegistry.models["DSparkDraftModel"].stock


def read_stage_n_as_layer_n(_):
    from vllm.models.deepseek_v4 import attention

    right = attention.extract_layer_index
    attention.extract_layer_index = lambda prefix: (
        right(prefix) % 4 if right(prefix) == 6 else right(prefix)
    )


def change_rope(**changes):
    def plant(_):
        from vllm.models.deepseek_v4 import attention

        right = attention.build_deepseek_v4_rope

        def wrong(config, **arguments):
            return (
                right(config, **arguments | changes)
                if changes
                else right(config, **arguments).half()
            )

        attention.build_deepseek_v4_rope = wrong

    return plant


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (shard_the_indexers_wq_b, r"indexer\.wq_b"),
        (leave_the_draft_without_the_plan, "640 is not divisible by 3"),
        (read_stage_n_as_layer_n, r"mtp\.2 \(layer 6\) with compression ratio 128 instead of 1"),
        (change_rope(compress_ratio=4), r"mtp\.0 \(layer 4\) with scaled RoPE"),
        (change_rope(), r"mtp\.0 \(layer 4\) with a RoPE table in torch.float16"),
    ],
    ids=["indexer padded", "draft unplanned", "stage 2 as layer 2", "scaled RoPE", "narrow RoPE"],
)
def test_a_wrong_build_stops_the_start(zygote, checkpoint, plant, message):
    with pytest.raises(RankError, match=message):
        loaded_shards(zygote, checkpoint("dspark"), 3, "dspark", prepare=plant)

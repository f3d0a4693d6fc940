import json

import pytest

from tests.support.builds import engine_config, joined
from tests.support.launch import real_vllm
from vllm_ds4_overlay.base.units import GIB
from vllm_ds4_overlay.estimate.fit import Budget, estimate
from vllm_ds4_overlay.estimate.footprint import ShardingChoices
from vllm_ds4_overlay.models import read_model
from vllm_ds4_overlay.models.deepseek_v4.tiny import tiny_config


@pytest.mark.parametrize(
    "ratios",
    [[128, 128, *[4, 128] * 29, 4], [0, 4, 4, 128, 128], [0, 4, 4], [0, 0]],
    ids=["Pro", "balanced", "no 128", "uncompressed"],
)
def test_kv_blocks_are_vllms_own_for_other_layer_patterns(zygote, tmp_path, ratios):
    config = tiny_config(compress_ratios=[*ratios, 0], num_hidden_layers=len(ratios))
    (tmp_path / "config.json").write_text(json.dumps(config))

    def allocate(rank):
        arguments = {"kv_cache_dtype": "fp8", "async_scheduling": True}
        with joined(rank, engine_config(tmp_path, 1, "mtp", **arguments)) as config:
            real_vllm.allocated(config)
            return real_vllm.kv_cache(config, [real_vllm.cache_layers(config)], [GIB])

    budget = Budget(max_batched=256, max_model_len=2048, kv_bytes=GIB)
    found = estimate(read_model(config), ShardingChoices(1), budget)
    planned = found.kv_blocks, found.kv_tokens, [found.gpus[0].block_bytes]
    assert zygote.on_ranks(1, allocate) == [planned]

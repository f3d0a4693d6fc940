import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.builds import engine_config, joined
from tests.support.launch import real_vllm
from tests.support.real_data import needs_real_data, real_config
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.units import GIB
from vllm_ds4_overlay.estimate.advice import alternatives
from vllm_ds4_overlay.estimate.fit import Budget, estimate
from vllm_ds4_overlay.estimate.footprint import ShardingChoices
from vllm_ds4_overlay.models import RELEASES, find_release, read_model
from vllm_ds4_overlay.models.deepseek_v4.releases import FLASH_0731
from vllm_ds4_overlay.models.deepseek_v4.tiny import tiny_config

MODEL = read_model(RELEASES[FLASH_0731])


@needs_real_data
@pytest.mark.parametrize("name", ["DeepSeek-V4-Flash", "DeepSeek-V4-Flash-0731", "DeepSeek-V4-Pro"])
def test_built_in_sizes_are_the_released_ones(name):
    assert read_model(RELEASES[find_release(name)]) == read_model(real_config(name))
    assert RELEASES[find_release(name)].items() <= real_config(name).items()


@settings(max_examples=25)
@given(st.integers(1, 8), st.integers(8, 100), st.sampled_from([None, 1 << 16, 1 << 20]))
def test_the_shortfall_is_exact_and_all_advice_fits(tp, gibibytes, length):
    sharding, budget = ShardingChoices(tp), Budget((gibibytes * GIB,), 1.0, 2048, length)
    found = estimate(MODEL, sharding, budget)
    if found.fits:
        assert found.kv_tokens >= found.limits.max_model_len
        return
    enough = gibibytes * GIB + found.short_bytes
    assert estimate(MODEL, sharding, replace(budget, cards=(enough,))).fits
    assert not estimate(MODEL, sharding, replace(budget, cards=(enough - 1,))).fits
    advice = alternatives(MODEL, sharding, budget)
    assert advice and all(one.estimate.fits and not one.estimate.marginal for one in advice)


@settings(max_examples=8)
@given(st.integers(24, 100))
def test_the_advice_names_the_fewest_gpus_that_will_do(gibibytes):
    budget = Budget((gibibytes * GIB,))
    sizes = (ShardingChoices(tp, drafting=False) for tp in range(2, 17))
    fewest = next(one for one in sizes if estimate(MODEL, one, budget).fits_clearly)
    advice = alternatives(MODEL, ShardingChoices(1, drafting=False), budget)
    assert fewest in [one.estimate.sharding for one in advice]


@settings(max_examples=150)
@given(
    st.sampled_from(sorted(tiny_config("dspark") | MODEL.config)),
    st.sampled_from([None, -1, 0, 3, 10**12, 1.5, True, "x", [], [[]], [99], {}, {"a": 1}]),
)
def test_any_config_gives_a_plan_or_a_clear_refusal(key, value):
    try:
        model = read_model({**MODEL.config, key: value})
        assert estimate(model, ShardingChoices(3), Budget((96 * GIB,))).gpus[0].weight_bytes > 0
    except BadInputError as error:
        assert "\n" not in str(error)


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

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.real_data import needs_real_data, real_config
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.units import GIB
from vllm_ds4_overlay.estimate.advice import alternatives
from vllm_ds4_overlay.estimate.architectures import MEMORY_RULES
from vllm_ds4_overlay.estimate.fit import Budget, estimate
from vllm_ds4_overlay.estimate.footprint import ShardingChoices
from vllm_ds4_overlay.models import ARCHITECTURES, RELEASES, find_release, read_model
from vllm_ds4_overlay.models.deepseek_v4.releases import FLASH_0731
from vllm_ds4_overlay.models.deepseek_v4.tiny import tiny_config

MODEL = read_model(RELEASES[FLASH_0731])


def test_every_architecture_has_memory_rules():
    assert tuple(MEMORY_RULES) == ARCHITECTURES


def test_an_architecture_never_borrows_the_rules_of_another():
    class Next(type(MODEL)):
        pass

    with pytest.raises(KeyError, match="Next"):
        estimate(Next.from_config(MODEL.config), ShardingChoices(2), Budget())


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

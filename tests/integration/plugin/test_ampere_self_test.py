"""The way past the Ampere self-test, and whom it blames. Its cases are in tests/kernels."""

from dataclasses import replace

import pytest

from tests.support.builds import build, engine_config, joined
from tests.support.zygote import RankError


def building(folder, **changes):
    """A rank whose self-test has one case, with these fields changed."""

    def on_rank(rank):
        from vllm_ds4_overlay.lab.sim import ampere

        ampere.install()
        from vllm_ds4_overlay.plugin.deepseek_v4.ampere import self_test

        self_test.CASES = [replace(self_test.CASES[0], **changes)]
        with joined(rank, engine_config(folder, 1)) as config:
            return bool(build(config))

    return on_rank


def test_the_variable_that_the_message_names_gets_past_it(zygote, checkpoint):
    on_rank = building(checkpoint(), reference=lambda *_, **__: None)
    with pytest.raises(RankError, match=r"wrong numbers.* set DS4_AMPERE_SELFTEST=0"):
        zygote.on_ranks(1, on_rank, {"DS4_SIM": "sm86"})
    assert zygote.on_ranks(1, on_rank, {"DS4_SIM": "sm86", "DS4_AMPERE_SELFTEST": "0"}) == [True]


def test_a_bug_in_our_reference_is_not_blamed_on_the_kernel(zygote, checkpoint):
    on_rank = building(checkpoint(), reference=lambda *_, **__: {}["planted"])
    with pytest.raises(RankError, match="KeyError: 'planted'") as raised:
        zygote.on_ranks(1, on_rank, {"DS4_SIM": "sm86"})
    assert "Ds4Error" not in str(raised.value)

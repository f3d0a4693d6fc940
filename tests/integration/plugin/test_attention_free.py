"""Ranks whose heads would all be padding hold experts in place of attention."""

import sys

import pytest

from tests.integration.plugin.test_any_size import SMALL
from tests.support.builds import build, engine_config, joined
from vllm_ds4_overlay.base.units import GIB
from vllm_ds4_overlay.estimate.footprint import ShardingChoices, footprint
from vllm_ds4_overlay.models import RELEASES, read_model
from vllm_ds4_overlay.models.deepseek_v4.releases import FLASH_0731


@pytest.mark.parametrize(("tp", "gibibytes"), [(5, 32.17), (6, 26.86), (7, 23.11)])
def test_the_fullest_gpu_holds_hardly_more_than_the_emptiest(tp, gibibytes):
    model = read_model(RELEASES[FLASH_0731])
    weights = footprint(model, ShardingChoices(tp)).weight_bytes(range(model.layers))
    assert round(max(weights) / GIB, 2) == gibibytes
    assert max(weights) - min(weights) < GIB / 4


@pytest.mark.parametrize(
    ("arguments", "holders"), [({}, 4), ({"kv_offloading_size": 1}, 5)], ids=["alone", "connector"]
)
def test_every_rank_keeps_attention_only_if_a_connector_may_read_its_cache(
    zygote, checkpoint, arguments, holders
):
    folder = checkpoint()

    def holds_attention(rank):
        with joined(rank, engine_config(folder, 5, **arguments)) as config:
            return any(
                ".attn." in name for name, _ in build(config, device="meta").named_parameters()
            )

    assert zygote.on_ranks(5, holds_attention) == [rank < holders for rank in range(5)]


def test_the_autotuner_waits_for_no_other_rank_in_attention_that_some_ranks_skip(
    zygote, checkpoint
):
    folder = checkpoint(**SMALL)

    def on_rank(rank):
        from vllm.models.deepseek_v4.attention import DeepseekV4Attention

        def tuning_group(*_):
            return sys.modules["flashinfer.autotuner"].get_autotune_process_group()

        DeepseekV4Attention.forward = tuning_group
        with joined(rank, engine_config(folder, 5)) as config:
            attention = build(config, device="meta").model.layers[0].attn
        if rank.number:
            return None
        from flashinfer.autotuner import set_autotune_process_group

        set_autotune_process_group("all ranks")
        return attention.forward(None, None, None), tuning_group()

    assert zygote.on_ranks(5, on_rank)[0] == (None, "all ranks")

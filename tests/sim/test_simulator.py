"""The simulator refuses what a GPU would, and is absent unless asked for."""

import os

import pytest
import torch

from tests.support.builds import build, engine_config, joined
from tests.support.zygote import RankError
from vllm_ds4_overlay.errors import BadInputError
from vllm_ds4_overlay.sim import register
from vllm_ds4_overlay.sim.chips import current_chip


def test_without_the_variable_it_does_nothing():
    before = dict(os.environ)
    assert register() is None
    assert os.environ == before


def test_an_unknown_chip_is_refused(monkeypatch):
    monkeypatch.setenv("DS4_SIM", "sm75")
    with pytest.raises(BadInputError, match="DS4_SIM is 'sm75'; use one of sm90, sm120"):
        current_chip()


def test_memory_that_a_gpu_leaves_uninitialised_starts_as_0xff(zygote, checkpoint):
    folder = checkpoint()

    def on_rank(rank):
        with joined(rank, engine_config(folder, 1)) as config:
            weight = build(config).model.layers[0].attn.wq_b.weight
        with torch.device("meta"):
            return weight.data.view(torch.uint8).unique().tolist(), torch.empty(1).is_meta

    assert zygote.on_ranks(1, on_rank) == [([0xFF], True)]


@pytest.mark.parametrize(("kernel", "heads"), [("flashinfer", 24), ("flashmla_decode", 32)])
def test_attention_refuses_a_head_count_that_its_kernel_lacks(zygote, kernel, heads):
    def call():
        from vllm_ds4_overlay.sim.kernels import attention

        query = torch.zeros(1, heads, heads, 512)
        getattr(attention, kernel)(q=query, query=query[0], out=query)

    with pytest.raises(RankError, match=f"KernelRuleError.* heads, not {heads}"):
        zygote.run(call)


def test_experts_refuse_a_width_that_their_backend_would(zygote, checkpoint):
    folder = checkpoint(**{"moe_intermediate_size": 688})

    def on_rank(rank):
        with joined(rank, engine_config(folder, 1, moe_backend="b12x")) as config:
            experts = build(config).model.layers[0].ffn.experts.routed_experts
            experts.quant_method.process_weights_after_loading(experts)

    with pytest.raises(RankError, match="multiples of 32, not 688"):
        zygote.on_ranks(1, on_rank)

"""The simulator refuses what a GPU would, and is absent unless asked for."""

import os

import pytest
import torch

from tests.support.builds import build, engine_config, joined
from tests.support.zygote import RankError
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.lab.sim import register
from vllm_ds4_overlay.lab.sim.chips import check_experts, current_chip
from vllm_ds4_overlay.reference import attention
from vllm_ds4_overlay.reference.numerics import dequantize_fp4, dequantize_fp8
from vllm_ds4_overlay.reference.rules import KernelRuleError


def test_without_the_variable_it_does_nothing():
    before = dict(os.environ)
    assert register() is None
    assert os.environ == before


def test_an_unknown_chip_is_refused(monkeypatch):
    monkeypatch.setenv("DS4_SIM", "sm75")
    with pytest.raises(BadInputError, match="DS4_SIM is 'sm75'; use one of sm86, sm90, sm120"):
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
        query = torch.zeros(1, heads, heads, 512)
        getattr(attention, kernel)(q=query, query=query[0], out=query)

    with pytest.raises(RankError, match=f"KernelRuleError.* heads, not {heads}"):
        zygote.run(call)


@pytest.mark.parametrize(
    ("wrong", "name"),
    [
        ({"sparse_indices": torch.zeros(8, dtype=torch.int32)}, "the key indices"),
        ({"sparse_indices": torch.zeros(2, 4, dtype=torch.int64)}, "the key indices"),
        ({"swa_topk_lens": torch.ones(1, 2, dtype=torch.int32)}, "the key counts"),
        ({"sinks": torch.zeros(6)}, "the sinks"),
        ({"out": torch.zeros(2, 8 * 512, dtype=torch.bfloat16)}, "attention's output"),
        ({"swa_kv_cache": torch.zeros(1, 64 * 584, dtype=torch.uint8)}, "the KV cache"),
    ],
)
def test_attention_neither_reshapes_nor_converts(wrong, name):
    call = {
        "query": torch.zeros(2, 8, 512, dtype=torch.bfloat16),
        "out": torch.ones(2, 8, 512, dtype=torch.bfloat16),
        "swa_kv_cache": torch.zeros(1, 64, 1, 584, dtype=torch.uint8),
        "sparse_indices": torch.zeros(2, 4, dtype=torch.int32),
        "swa_topk_lens": torch.ones(2, dtype=torch.int32),
        "sinks": torch.zeros(8),
        "bmm1_scale": 1.0,
        **dict.fromkeys(("compressed_kv_cache", "extra_sparse_indices", "extra_sparse_topk_lens")),
    }
    attention.flashinfer(**call)
    assert not call["out"].any()
    with pytest.raises(KernelRuleError, match=f"^{name} must be"):
        attention.flashinfer(**call | wrong)


def test_fp4_is_dequantized_to_fp32_whatever_the_default_dtype():
    packed = torch.zeros(4, 32, dtype=torch.uint8)
    torch.set_default_dtype(torch.bfloat16)  # as while vLLM loads a model
    try:
        assert dequantize_fp4(packed, packed[:, :2]).dtype == torch.float32
    finally:
        torch.set_default_dtype(torch.float32)


def test_scales_must_cover_their_weights_in_the_formats_own_groups():
    packed, fp8 = torch.zeros(4, 32, dtype=torch.uint8), torch.zeros(2, 128, 128)
    assert dequantize_fp4(packed, packed[:, :2]).shape == (4, 64)
    with pytest.raises(KernelRuleError, match="a scale for each 32 values"):
        dequantize_fp4(packed, packed[:, :4])
    with pytest.raises(KernelRuleError, match="whole blocks"):
        dequantize_fp8(fp8, torch.ones(1, 1))


def project_attention_output(zygote, folder, env=(), linear_backend="auto"):
    def on_rank(rank):
        with joined(rank, engine_config(folder, 1)) as config:
            # These come after the config step, in which the plugin would refuse them.
            config.kernel_config.linear_backend = linear_backend
            os.environ.update(env)
            attn = build(config).model.layers[0].attn
            for linear in (attn.wo_a, attn.wo_b):
                linear.quant_method.process_weights_after_loading(linear)
            return attn._o_proj(torch.zeros(2, 64, 512).bfloat16(), torch.arange(2)).shape

    return zygote.on_ranks(1, on_rank)[0]


@pytest.mark.parametrize(
    "other", [{"linear_backend": "b12x"}, {"env": {"VLLM_USE_DEEP_GEMM": "0"}}], ids=str
)
def test_the_einsum_refuses_a_wo_a_that_deep_gemm_did_not_prepare(zygote, checkpoint, other):
    assert project_attention_output(zygote, checkpoint()) == (2, 256)
    with pytest.raises(RankError, match=r"wo_a.* \[8, 128, 4096\], not .* \[1024, 4096\]"):
        project_attention_output(zygote, checkpoint(), **other)


@pytest.mark.parametrize(
    ("width", "a16", "refusal"),
    [
        (688, "0", "multiples of 32, not 688"),
        (704, "1", "overflows its workspace"),
        (704, "0", "prepares no launchers"),
    ],
)
def test_experts_refuse_a_width_that_their_backend_would(zygote, checkpoint, width, a16, refusal):
    folder = checkpoint(moe_intermediate_size=width)

    def on_rank(rank):
        with joined(rank, engine_config(folder, 1, moe_backend="b12x")) as config:
            experts = build(config).model.layers[0].ffn.experts.routed_experts
            experts.quant_method.process_weights_after_loading(experts)

    with pytest.raises(RankError, match=refusal):
        zygote.on_ranks(1, on_rank, {"VLLM_B12X_MOE_FP4_FORCE_A16": a16})


def test_b12x_a16_takes_narrow_widths_and_whole_blocks():
    def takes(width):
        try:
            check_experts("B12X_MXFP4_BF16", width, expert_parallel=False)
        except KernelRuleError:
            return False
        return True

    assert list(filter(takes, range(192, 800))) == [192, 224, 256, 384, 512, 640, 768]

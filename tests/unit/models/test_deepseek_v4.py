import pytest

from tests.support import variants
from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.models import read_model
from vllm_ds4_overlay.models.decoder.config import needs_plan
from vllm_ds4_overlay.models.deepseek_v4.tiny import tiny_config
from vllm_ds4_overlay.sharding.plan import Parallelism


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
    specs = read_model(config).draft_tensors
    assert {(spec.name[:5], spec.layer) for spec in specs} == {
        (f"mtp.{n}", 43 + n) for n in range(3)
    }
    assert not any("compressor" in spec.name for spec in specs)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"hidden_size": "256"}, "hidden_size must be a whole number"),
        ({"o_groups": 7}, "64 heads do not fill 7 o_groups"),
        ({"compress_ratios": [0, 4]}, "compress_ratios must give"),
        ({"compress_ratios": [0, 4, 8, 4]}, "compress_ratios must give"),
        ({"quantization_config": {"quant_method": "awq"}}, "'awq'.* no shard plan"),
        ({"architectures": ["LlamaForCausalLM"], "o_groups": None}, "not DeepSeek V4"),
    ],
)
def test_a_config_without_a_plan_is_refused_by_its_cause(config, message):
    with pytest.raises(BadInputError, match=message):
        read_model(tiny_config(**config))

import pytest

from tests.support.real_data import (
    FLASH,
    FLASH_0731,
    GIB_PER_RANK_0731,
    needs_real_data,
    real_config,
    real_tensors,
)
from vllm_ds4_overlay.estimate.weights import Weights
from vllm_ds4_overlay.models import read_model
from vllm_ds4_overlay.sharding.plan import ExpertLayout, Parallelism
from vllm_ds4_overlay.sharding.storage import Format

pytestmark = needs_real_data


def described(model):
    geometry = read_model(real_config(model))
    return geometry, [*geometry.target_tensors, *geometry.draft_tensors]


@pytest.mark.parametrize("model", [FLASH, FLASH_0731])
def test_the_catalogue_is_exactly_the_released_tensors(model):
    listed = [(n, spec.dtype, spec.shape) for spec in described(model)[1] for n in spec.names()]
    assert sorted(listed) == sorted(real_tensors(model))


@pytest.mark.parametrize("tp", [3, 5, 6, 7])
def test_weights_per_rank_in_each_layout(tp):
    geometry, specs = described(FLASH_0731)
    layouts = {
        "padded 128": ExpertLayout(),
        "rotated": ExpertLayout(rotated=True),
    }
    for name, layout in layouts.items():
        plan = geometry.plan(Parallelism(tp), layout)
        largest = max(Weights.of(specs).on_ranks(plan))
        assert round(largest / 2**30, 2) == GIB_PER_RANK_0731[tp][name]


@pytest.mark.parametrize(
    ("model", "experts", "tensors"),
    [
        ("DeepSeek-V4-Pro", Format.MXFP4, 145_116),
        ("DeepSeek-V4-Flash-0731-REAP-K160", Format.MXFP4, 72_317 - 46 * 96 * 6),
        ("sgl-DeepSeek-V4-Flash-FP8", Format.FP8, 69_187),
        ("nvidia-DeepSeek-V4-Flash-NVFP4", Format.NVFP4, 69_187 + 43 * 256 * 6),
        ("DeepSeek-V4-Flash-Vision-Exp-reconstructed", Format.MXFP4, 72_317 + 46 + 3),
    ],
)
def test_the_rest_of_the_family_plans_at_every_size(model, experts, tensors):
    geometry, specs = described(model)
    assert geometry.expert_format is experts
    assert sum(len(spec.names()) for spec in specs) == tensors
    kinds = {spec.split: spec for spec in specs if spec.split}.values()
    for tp in (*range(2, 17), 24):
        plan = geometry.plan(Parallelism(tp), ExpertLayout(rotated=True))
        for spec in kinds:
            lengths = [spec.stored_shard(plan, rank).length for rank in range(tp)]
            assert sum(lengths) == spec.shape[spec.split.axis]

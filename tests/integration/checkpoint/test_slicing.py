import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.profiler import profile

from tests.support import variants
from tests.support.rejoin import as_bytes
from vllm_ds4_overlay.checkpoint.dtypes import TORCH_DTYPES
from vllm_ds4_overlay.checkpoint.slicing import load_shard
from vllm_ds4_overlay.models import read_model
from vllm_ds4_overlay.models.deepseek_v4.tiny import tiny_config
from vllm_ds4_overlay.sharding.plan import ROUTED, ExpertLayout, Parallelism, ShardPlan
from vllm_ds4_overlay.sharding.tensors import DTYPE_BYTES


@st.composite
def plans(draw):
    groups = draw(st.integers(1, 16))
    config = tiny_config(
        hidden_size=32,
        q_lora_rank=32,
        head_dim=128,
        o_groups=groups,
        num_attention_heads=groups * draw(st.integers(1, 3)),
        o_lora_rank=draw(st.sampled_from([128, 256])),
        moe_intermediate_size=32 * draw(st.integers(1, 96)),
        n_shared_experts=draw(st.integers(1, 2)),
        vocab_size=draw(st.integers(1, 2000)),
        num_hidden_layers=draw(st.integers(1, 4)),
        **draw(st.sampled_from([{}, variants.FP8, variants.NVFP4, variants.UNQUANTIZED])),
    )
    parallel = Parallelism(draw(st.integers(1, 16)), draw(st.integers(1, 2)))
    layout = ExpertLayout(draw(st.booleans()), draw(st.sampled_from([32, 64, 128])))
    model = read_model(config)
    return model, ShardPlan(model.dimensions, parallel, layout)


def from_bytes(spec, raw):
    return torch.from_numpy(raw).view(TORCH_DTYPES[spec.dtype]).squeeze(-1)


@settings(max_examples=40)
@given(plans())
def test_shards_rejoin_byte_for_byte_and_no_unit_is_split(planned):
    model, plan = planned
    random = np.random.default_rng(0)
    specs = [*model.target_tensors, *model.draft_tensors]
    for spec in (s for s in specs if s.split and s.layer in (None, 0, model.layers)):
        axis, size = spec.split.axis, DTYPE_BYTES[spec.dtype]
        original = random.integers(1, 64, (*spec.shape, size), dtype=np.uint8)
        inert = as_bytes(torch.ones(1)) if spec.dtype == "F32" and "scale" in spec.name else 0
        parts = []
        for rank in range(plan.parallel.ranks if spec.split.dim == ROUTED else plan.parallel.tp):
            logical, stored = (
                plan.shard(spec.split.dim, rank, spec.layer or 0),
                spec.stored_shard(plan, rank),
            )
            assert logical.length == 0 or stored.start * spec.split.unit.elements == logical.start
            memory = np.full((*spec.allocated_shape(plan, rank), size), 0xFF, dtype=np.uint8)
            load_shard(from_bytes(spec, memory), from_bytes(spec, original), spec, stored)
            real, padding = np.split(memory, [stored.length], axis)
            assert (padding == inert).all()
            parts.append(real)
        assert np.array_equal(np.concatenate(parts, axis), original)


def test_loading_a_padded_shard_allocates_nothing():
    model = read_model(tiny_config())
    plan = ShardPlan(model.dimensions, Parallelism(3))
    for spec in (s for s in model.target_tensors if s.split and s.layer == 0):
        source = torch.empty(spec.shape, dtype=TORCH_DTYPES[spec.dtype])
        destination = source.new_empty(spec.allocated_shape(plan, 2))
        with profile(profile_memory=True) as run:
            load_shard(destination, source, spec, spec.stored_shard(plan, 2))
        assert sum(max(event.cpu_memory_usage, 0) for event in run.events()) == 0

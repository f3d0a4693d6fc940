"""What each rank holds of V4.1, against the checkpoint and without the plan."""

import json
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.support.builds import build, engine_config, joined, load
from tests.support.launch import real_vllm
from tests.support.real_data import config_folder, needs_real_data, real_tensors
from tests.support.rejoin import as_bytes, shard_of
from tests.support.v41.faults import FAULTS
from vllm_ds4_overlay.checkpoint.dtypes import TORCH_DTYPES
from vllm_ds4_overlay.checkpoint.tiny import write_tokenizer
from vllm_ds4_overlay.estimate.fit import Budget, estimate
from vllm_ds4_overlay.estimate.footprint import ShardingChoices, footprint
from vllm_ds4_overlay.estimate.host import HostTables
from vllm_ds4_overlay.models import read_model
from vllm_ds4_overlay.models.deepseek_v41.releases import FLASH, RELEASES

SHARDED = re.compile(
    r"(layers|mtp)\.(\d+)\."
    r"(attn\.(?:wq_b|wo_a|wo_b)\.\w+|attn\.attn_sink|ffn\.\w*experts\..*|engram\.(?:embed|wkv)\.\w+)"
)
ENGRAM = {
    "engram.embed.weight": "engram.embed_tokens.weight",
    "engram.embed.scale": "engram.embed_tokens.weight_scale_inv",
    "engram.wkv.weight": "engram.wkv.weight",
    "engram.wkv.scale": "engram.wkv.weight_scale",
}
thorough = pytest.mark.thorough


def sizes(*tps):
    return [tps[0], *(pytest.param(tp, marks=thorough) for tp in tps[1:])]


def loaded_shards(zygote, folder, tp, plant=None):
    def on_rank(rank):
        if plant:
            plant(rank)
        with joined(rank, engine_config(folder, tp, "dspark")) as config:
            target = load(config, build(config)).language_model
            draft = load(config, build(config, draft=True))
        layers = {"layers": target.model.layers, "mtp": draft.model.layers}
        held = {
            "embed.weight": target.model.embed_tokens.weight,
            "head.weight": target.lm_head.weight,
        }
        for match in filter(None, map(SHARDED.fullmatch, load_file(folder / "model.safetensors"))):
            layer, name = layers[match[1]][int(match[2])], match[3]
            is_engram = name in ENGRAM
            held[match[0]] = (
                layer.get_parameter(ENGRAM[name]) if is_engram else shard_of(layer, name)
            )
        return {name: as_bytes(shard) for name, shard in held.items()}

    return zygote.on_ranks(tp, on_rank)


def assert_rejoins(folder, ranks):
    stored = load_file(folder / "model.safetensors")
    assert len(ranks[0]) > 300
    for name in ranks[0]:
        original, axis = as_bytes(stored[name]), int(".w2." in name or ".wo_b." in name)
        if name.endswith(".scale") and ".experts." not in name and ".embed." not in name:
            original = original.repeat(32, axis=0)
        parts = [rank[name] for rank in ranks]
        if ".engram.wkv." in name and len(ranks) in (3, 6, 7):
            assert all(np.array_equal(part, original) for part in parts), f"{name} is not whole"
            continue
        real, tail = np.split(np.concatenate(parts, axis), [original.shape[axis]], axis)
        assert np.array_equal(real, original), f"{name} does not rejoin"
        assert not tail.any(), f"the padding of {name} is not inert"


@pytest.mark.parametrize("tp", sizes(3, 4, 5, 6, 7, 8))
def test_shards_rejoin_byte_for_byte(zygote, tiny_v41, tp):
    assert_rejoins(tiny_v41, loaded_shards(zygote, tiny_v41, tp))


@thorough
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_does_not_rejoin(zygote, tiny_v41, fault):
    plant, symptom = FAULTS[fault]
    ranks = loaded_shards(zygote, tiny_v41, 3, plant)
    with pytest.raises(AssertionError, match=symptom):
        assert_rejoins(tiny_v41, ranks)


@needs_real_data
@pytest.mark.parametrize("tp", sizes(3, 4, 5, 6, 7, 8))
def test_every_released_tensor_loads_on_every_rank_and_takes_what_was_planned(
    zygote, tmp_path, monkeypatch, tp
):
    monkeypatch.setenv("DS4_SIM", "sm120")  # for the estimate, as for the ranks
    tokenizer = str(tmp_path)
    write_tokenizer(tmp_path, 640, read_model(RELEASES[FLASH]).MINIATURE.reserved_tokens)
    # A draft's copies of what the checkpoint stores once.
    copies = ("embed_tokens.weight", "lm_head.weight", "context_wkv_proj")

    def on_rank(rank):
        listed = real_tensors("DeepSeek-V4.1-Flash")
        assert len(listed) == 96_085
        kinds = {(dtype, shape) for _, dtype, shape in listed}
        meta = {k: torch.empty(k[1], dtype=TORCH_DTYPES[k[0]], device="meta") for k in kinds}
        options = {"tokenizer": tokenizer, "hf_overrides": {"engram_compressed_vocab_size": 612}}
        folder, on_gpu, on_host = config_folder("DeepSeek-V4.1-Flash-reconstructed"), 0, 0
        with joined(rank, engine_config(folder, tp, "dspark", **options)) as config:
            for is_draft in (False, True):
                built = build(config, is_draft, "meta")
                loaded = built.load_weights((n, meta[dtype, shape]) for n, dtype, shape in listed)
                for name, parameter in built.named_parameters():
                    if ".engram.embed_tokens." in name:
                        on_host += parameter.nbytes
                    elif is_draft and any(copy in name for copy in copies):
                        continue
                    else:
                        on_gpu += parameter.nbytes
                    assert name in loaded
        return on_gpu, on_host

    on_gpu, on_host = zip(*zygote.on_ranks(tp, on_rank), strict=True)
    model = read_model(RELEASES[FLASH])
    print(tp, "GiB", max(on_gpu) / 2**30)
    assert footprint.__wrapped__(model, ShardingChoices(tp)).weight_bytes(
        range(40)
    ) == pytest.approx(on_gpu, abs=2**20)
    assert HostTables.of(model, tp).exact == pytest.approx(on_host, rel=1e-4)


@pytest.mark.parametrize("draft", ["dspark", None])
def test_the_kv_cache_is_planned_to_the_block(zygote, tmp_path, draft):
    model = read_model(RELEASES[FLASH])
    (tmp_path / "config.json").write_text(
        json.dumps(model.MINIATURE.with_tokenizer(model.config, 640))
    )
    write_tokenizer(tmp_path, 640, model.MINIATURE.reserved_tokens)

    def on_rank(rank):
        sizes = {"max_model_len": 300_000, "max_num_batched_tokens": 4096}
        with joined(rank, engine_config(tmp_path, 1, draft, **sizes)) as config:
            _, buffers = real_vllm.allocated(config)
            return buffers, real_vllm.kv_cache(config, [real_vllm.cache_layers(config)], [5 << 30])

    ((buffers, kv_cache),) = zygote.on_ranks(1, on_rank)
    budget = Budget(max_batched=4096, max_model_len=300_000, kv_bytes=5 << 30)
    planned = estimate(model, ShardingChoices(1, drafting=bool(draft)), budget)
    assert kv_cache == (planned.kv_blocks, planned.kv_tokens, [planned.gpus[0].block_bytes])
    staged_rows = 2 * 4096 * 24 * 256 * 2  # which count as a workspace, since ranks share them out
    assert buffers - staged_rows == pytest.approx(planned.gpus[0].buffer_bytes, abs=2**20)

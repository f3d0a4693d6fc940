"""Through vLLM's real model classes and loader, on real processes."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import variants
from tests.support.builds import build, engine_config, joined, load
from tests.support.rejoin import assert_rejoins, loaded_shards
from tests.support.zygote import RankError
from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.models.deepseek_v4.tiny import tiny_config

PADDED_TO_64 = {"env": {"DS4_LAYOUT": "padded"}, "moe_backend": "triton"}
THOROUGH = pytest.mark.thorough
W2 = "layers.{}.ffn.experts.0.w2.{}"


def widths(ranks, name):
    return [rank[name].shape[1] for rank in ranks]


def test_tp3_padded_to_64_cuts_w2_at_bytes_352_and_scales_22(zygote, checkpoint):
    ranks = loaded_shards(zygote, checkpoint(), 3, "mtp", **PADDED_TO_64)
    assert_rejoins(checkpoint(), ranks)
    assert widths(ranks, W2.format(0, "weight")) == [352] * 3
    assert widths(ranks, W2.format(0, "scale")) == [22] * 3


def test_rotation_continues_from_layer_to_layer_and_into_the_draft(zygote, checkpoint):
    ranks = loaded_shards(zygote, checkpoint("dspark"), 3, "dspark")
    assert_rejoins(checkpoint("dspark"), ranks)
    names = [f"layers.{n}" for n in range(4)] + [f"mtp.{n}" for n in range(3)]
    dealt = [widths(ranks, f"{name}.ffn.experts.0.w2.weight") for name in names]
    assert dealt[0] == [384, 320, 320]
    assert [layer.index(384) for layer in dealt] == [0, 1, 2, 0, 1, 2, 0]


def test_tp7_loads_ranks_that_own_no_head(zygote, checkpoint):
    ranks = loaded_shards(
        zygote, checkpoint(), 7, "mtp", {"DS4_SIM": "sm90", "DS4_LAYOUT": "padded"}
    )
    assert_rejoins(checkpoint(), ranks)
    assert [bool(rank["layers.0.attn.wq_b.weight"].any()) for rank in ranks] == [
        1,
        1,
        1,
        1,
        0,
        0,
        0,
    ]


def test_a_rank_with_no_head_holds_no_attention(zygote, checkpoint):
    folder = checkpoint("dspark")

    def on_rank(rank):
        with joined(rank, engine_config(folder, 5, "dspark")) as config:
            models = [load(config, build(config, draft)) for draft in (False, True)]
        names = ([name for name, _ in model.named_parameters()] for model in models)
        return [{name.split(".")[4] for name in some if ".attn." in name} for some in names]

    *others, (target, draft) = zygote.on_ranks(5, on_rank)
    assert (target, draft) == (set(), {"fused_wqa_wkv", "q_norm", "kv_norm"})
    assert all({"wq_b", "indexer"} < target and "wq_b" in draft for target, draft in others)


@pytest.mark.parametrize(
    ("tp", "config"),
    [
        (3, variants.FP8),
        (3, variants.NVFP4),
        (5, {"quantization_config": None, "moe_intermediate_size": 416}),
        (3, {"moe_intermediate_size": 256, "n_shared_experts": 2, "vocab_size": 1001}),
        (4, {"moe_intermediate_size": 416, "num_attention_heads": 24, "o_groups": 6}),
    ],
    ids=["fp8 experts", "nvfp4", "unquantized", "fewer blocks than ranks", "a ragged last block"],
)
def test_other_formats_and_geometries_rejoin(zygote, checkpoint, tp, config):
    folder = checkpoint(**config)
    assert_rejoins(folder, loaded_shards(zygote, folder, tp, "mtp"))


def test_the_vision_variants_language_model_rejoins(zygote, checkpoint):
    folder = checkpoint("dspark", **variants.VISION)
    assert_rejoins(folder, loaded_shards(zygote, folder, 3, "dspark", language_model_only=True))


def test_a_draft_gets_the_layout_of_its_own_backend(zygote, checkpoint):
    draft = {"method": "mtp", "num_speculative_tokens": 2, "moe_backend": "flashinfer_cutlass"}
    ranks = loaded_shards(zygote, checkpoint(), 3, "mtp", speculative_config=draft)
    assert_rejoins(checkpoint(), ranks)
    assert widths(ranks, W2.format(0, "weight")) == [384, 320, 320]
    assert widths(ranks, "mtp.0.ffn.experts.0.w2.weight") == [384] * 3


def test_unlike_cards_agree_on_one_layout(zygote, checkpoint):
    def last_rank_has_another_backend(rank):
        from vllm_ds4_overlay.lab.sim import chips

        if rank.number == 2:
            chips.CHIPS["sm120"] = chips.Chip((12, 0), "flashinfer_cutlass", ())

    ranks = loaded_shards(zygote, checkpoint(), 3, prepare=last_rank_has_another_backend)
    assert_rejoins(checkpoint(), ranks)
    assert widths(ranks, W2.format(0, "weight")) == [384] * 3


def test_nodes_that_ask_for_different_layouts_are_stopped(zygote, checkpoint):
    def own_environment(rank):
        import os

        os.environ["DS4_LAYOUT"] = "padded" if rank.number else "rotated"

    with pytest.raises(RankError, match="DS4_LAYOUT differs between ranks"):
        loaded_shards(zygote, checkpoint(), 3, prepare=own_environment)


def test_rotation_is_refused_where_flashinfer_tunes_all_ranks_for_one_width(zygote, checkpoint):
    folder = checkpoint(num_hidden_layers=1)

    def layout(autotune):
        def on_rank(rank):
            options = {"moe_backend": "flashinfer_cutlass", "enable_flashinfer_autotune": autotune}
            with joined(rank, engine_config(folder, 3, **options)) as config:
                return build(config, device="meta").ds4_loader.plan.experts.rotated

        return zygote.on_ranks(3, on_rank, {"DS4_LAYOUT": "rotated"})

    assert layout(autotune=False) == [True] * 3
    with pytest.raises(RankError, match="add --no-enable-flashinfer-autotune"):
        layout(autotune=True)


@pytest.fixture
def edited(checkpoint, tmp_path):
    def edited(edit, file="model.safetensors"):
        """Only the loader checks a .pt file."""
        tensors = load_file(checkpoint() / "model.safetensors")
        edit(tensors)
        (torch.save if file.endswith(".pt") else save_file)(tensors, tmp_path / file)
        (tmp_path / "config.json").write_bytes((checkpoint() / "config.json").read_bytes())
        return tmp_path

    return edited


@pytest.mark.parametrize(
    "name",
    [
        "layers.2.ffn.experts.5.w3.scale",  # one expert of a stacked parameter
        "layers.1.attn.wkv.weight",  # one half of a fused parameter, which vLLM loads
        "mtp.0.hnorm.weight",
    ],
)
def test_a_missing_tensor_stops_the_start_with_its_name(zygote, edited, name):
    with pytest.raises(RankError, match=f"lacks {name};"):
        loaded_shards(zygote, edited(lambda tensors: tensors.pop(name), "model.pt"), 3, "mtp")


def test_a_tensor_of_unexpected_shape_stops_the_start_with_its_name(zygote, edited):
    name = "layers.0.ffn.experts.1.w2.weight"
    folder = edited(
        lambda tensors: tensors.update({name: torch.ones(256, 1056, dtype=torch.int8)}), "model.pt"
    )
    with pytest.raises(RankError, match=rf"{name} is I8 \[256, 1056\].*\[256, 1024\]"):
        loaded_shards(zygote, folder, 3)


def test_scales_saved_as_floats_under_vllms_names_load_alike(zygote, checkpoint, edited):
    def convert(tensors):
        for name in [name for name in tensors if name.endswith(".scale")]:
            ending = "weight_scale" if ".experts." in name else "weight_scale_inv"
            tensors[name.removesuffix("scale") + ending] = tensors.pop(name).float()
        tensors["mtp.0.emb.tok_emb.weight"] = tensors["embed.weight"].clone()

    def parameters(folder):
        def on_rank(rank):
            with joined(rank, engine_config(folder, 3, "mtp")) as config:
                models = [load(config, build(config, draft)) for draft in (False, True)]
            named = (pair for model in models for pair in model.named_parameters())
            return {n: p.data.view(torch.uint8).numpy().tobytes() for n, p in named if "scale" in n}

        return zygote.on_ranks(3, on_rank)

    assert parameters(edited(convert)) == parameters(checkpoint())


def test_a_parameter_that_no_tensor_fills_stops_the_start_with_its_name(zygote, checkpoint):
    folder = checkpoint()

    def on_rank(rank):
        with joined(rank, engine_config(folder, 3)) as config:
            model = build(config)
            model.model.layers[1].attn.novelty = torch.nn.Parameter(torch.empty(4))
            load(config, model)

    with pytest.raises(RankError, match=r"loaded into model\.layers\.1\.attn\.novelty"):
        zygote.on_ranks(3, on_rank)


def test_a_reload_is_refused_before_any_weight_moves(zygote, checkpoint):
    folder = checkpoint()

    def on_rank(rank):
        from vllm.model_executor.model_loader.reload.inplace import reload_weights

        with joined(rank, engine_config(folder, 3)) as config:
            model = load(config, build(config))
            with pytest.raises(Ds4Error, match="cannot be reloaded in place"):
                reload_weights(config, model, None, None, is_checkpoint_format=True)
            with pytest.raises(Ds4Error, match="cannot be reloaded in place"):
                load(config, model)
        return any(parameter.is_meta for parameter in model.parameters())

    assert zygote.on_ranks(3, on_rank) == [False] * 3


def test_a_dspark_draft_may_come_from_another_checkpoint(zygote, checkpoint):
    target, other = checkpoint(), checkpoint("dspark")

    def on_rank(rank):
        draft = {"method": "dspark", "num_speculative_tokens": 5, "model": str(other)}
        with joined(rank, engine_config(target, 3, speculative_config=draft)) as config:
            model = build(config, draft=True)
            return len(model.load_weights(load_file(other / "model.safetensors").items())), len(
                model.model.layers
            )

    assert all(loaded > 60 and stages == 3 for loaded, stages in zygote.on_ranks(3, on_rank))


def test_a_linear_left_unquantized_is_refused_by_name(zygote, checkpoint):
    mixed = tiny_config()["quantization_config"] | {"ignored_layers": ["layers.1.attn.wo_a"]}
    with pytest.raises(RankError, match=r"leaves layers\.1\.attn\.wo_a unquantized"):
        loaded_shards(zygote, checkpoint(quantization_config=mixed), 3)


def test_experts_that_vllm_builds_in_another_format_are_refused_by_name(zygote, checkpoint):
    mixed = tiny_config()["quantization_config"] | {"ignored_layers": ["layers.0.ffn.experts"]}
    with pytest.raises(RankError, match=r"layers\.0\.ffn\.experts with Unquantized.* as they are"):
        loaded_shards(zygote, checkpoint(quantization_config=mixed), 3)


@pytest.mark.parametrize(
    ("tp", "config"),
    [
        (9, {}),
        *(pytest.param(tp, {}, marks=THOROUGH) for tp in (10, 11, 12, 13, 14, 15, 16)),
        pytest.param(24, variants.PRO, marks=THOROUGH),
    ],
)
def test_more_ranks_than_groups_rejoin(zygote, checkpoint, tp, config):
    folder = checkpoint(**config)
    assert_rejoins(folder, loaded_shards(zygote, folder, tp, "mtp"))


@pytest.mark.parametrize(
    ("file", "arguments"),
    [
        ("model.safetensors", {"load_format": "hf", "safetensors_load_strategy": "prefetch"}),
        ("model.safetensors", {"load_format": "safetensors"}),
        ("model.safetensors", {"model_loader_extra_config": {"enable_multithread_load": True}}),
        ("consolidated.safetensors", {"load_format": "mistral"}),
        ("model.pt", {"load_format": "pt"}),
    ],
    ids=["prefetch", "safetensors", "threads", "mistral", "pt"],
)
def test_load_formats_that_pass_through_the_plan_rejoin(zygote, edited, file, arguments):
    folder = edited(lambda tensors: None)
    tensors = load_file(folder / "model.safetensors")
    if not (folder / file).exists():
        (torch.save if file.endswith(".pt") else save_file)(tensors, folder / file)
    assert_rejoins(folder, loaded_shards(zygote, folder, 3, **arguments))


def test_expert_parallel_ranks_hold_their_own_experts_whole(zygote, checkpoint):
    folder = checkpoint(n_routed_experts=256, moe_intermediate_size=128, num_hidden_layers=1)

    def on_rank(rank):
        arguments = {"enable_expert_parallel": True, "enable_ep_weight_filter": True}
        with joined(rank, engine_config(folder, 3, **arguments)) as config:
            layer = load(config, build(config)).model.layers[0]
        return layer.ffn.experts.routed_experts.w2_weight.data

    ranks, stored = zygote.on_ranks(3, on_rank), load_file(folder / "model.safetensors")
    assert [len(held) for held in ranks] == [86, 85, 85]
    whole = torch.stack([stored[f"layers.0.ffn.experts.{n}.w2.weight"] for n in range(256)])
    assert torch.equal(torch.cat(ranks), whole.view(torch.uint8))

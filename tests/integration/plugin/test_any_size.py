"""What the plugin mends in DeepSeek V4 at every size, also where vLLM's own classes run."""

import json
import math
import os
import shutil

import numpy
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import variants
from tests.support.builds import build, engine_config, joined, load
from tests.support.rejoin import as_bytes, assert_rejoins, loaded_shards
from tests.support.zygote import RankError
from tests.unit.checkpoint.test_verifying import leave_half_a_hole, write_zeros_over_half
from vllm_ds4_overlay.checkpoint.inspection import inspect
from vllm_ds4_overlay.models import read_model

SMALL = {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 1}
SMALL |= {"n_routed_experts": 4, "num_experts_per_tok": 4}
SMALL_DSPARK = SMALL | {"dspark_target_layer_ids": [0]}
NVFP4 = variants.NVFP4["quantization_config"]
NVIDIA = {"quantization_config": NVFP4 | {"ignore": ["*.attn.*", "head", "mtp.*"]}}
WITHOUT_PLUGIN = {"VLLM_PLUGINS": "ds4_sim"}
EXPERT_PARALLEL = {"enable_expert_parallel": True}
THOROUGH = pytest.mark.thorough
E8M0, FILE = torch.float8_e8m0fnu, "model.safetensors"


@pytest.fixture
def changed(tmp_path):
    def changed(folder, scales=None, **config):
        """A copy with other scales, or with other keys in its config."""
        copy = shutil.copytree(folder, tmp_path / "copy")
        if scales:
            tensors = load_file(folder / FILE)
            tensors |= {name: scales(t) for name, t in tensors.items() if name.endswith(".scale")}
            save_file(tensors, copy / FILE)
        config = json.loads((folder / "config.json").read_text()) | config
        kept = {key: value for key, value in config.items() if value is not None}
        (copy / "config.json").write_text(json.dumps(kept))
        return copy

    return changed


def same_scales(zygote, folders, tp, draft="mtp", env=None, **arguments):
    """Whether two checkpoints leave the same bytes in every rank's scales, the draft's too."""

    def on_rank(rank):
        with joined(rank, engine_config(folders[0], tp, draft, **arguments)) as first:
            found = [scales_of(first)]
        from vllm.config import set_current_vllm_config

        with set_current_vllm_config(second := engine_config(folders[1], tp, draft, **arguments)):
            found.append(scales_of(second))
        assert len(found[0]) > 10
        return found[0] == found[1]

    def scales_of(config):
        models = [load(config, build(config, is_draft)) for is_draft in (False, True)]
        named = (pair for model in models for pair in model.named_parameters())
        return [(n, as_bytes(p).tobytes()) for n, p in named if "weight_scale" in n]

    return all(zygote.on_ranks(tp, on_rank, env))


@pytest.mark.parametrize(
    ("tp", "draft", "arguments", "stored"),
    [
        (1, "dspark", {}, lambda scale: scale.to(E8M0).view(torch.uint8)),
        (2, "mtp", {}, lambda scale: scale.to(E8M0)),
        pytest.param(3, "mtp", {}, lambda scale: scale.to(E8M0), marks=THOROUGH),
        (3, "mtp", EXPERT_PARALLEL, lambda scale: scale.to(E8M0)),
    ],
)
def test_e8m0_scales_of_fp8_experts_load_as_their_values(
    zygote, checkpoint, changed, tp, draft, arguments, stored
):
    folder = checkpoint(draft, **(SMALL if draft == "mtp" else SMALL_DSPARK), **variants.FP8)
    assert same_scales(zygote, [folder, changed(folder, stored)], tp, draft, **arguments)


def test_vllm_alone_still_misreads_them(zygote, checkpoint, changed):
    folder = checkpoint(**SMALL, **variants.FP8)
    folders = [folder, changed(folder, lambda scale: scale.to(E8M0))]
    assert not same_scales(zygote, folders, 1, env=WITHOUT_PLUGIN)


@pytest.mark.parametrize(
    ("tp", "arguments"), [(1, {}), pytest.param(3, EXPERT_PARALLEL, marks=THOROUGH)]
)
def test_float_scales_of_fp4_experts_load_as_exponents(zygote, checkpoint, changed, tp, arguments):
    folder = checkpoint(**SMALL)
    assert same_scales(zygote, [folder, changed(folder, torch.Tensor.float)], tp, **arguments)


def test_scales_that_e8m0_cannot_hold_are_refused_and_not_rounded(zygote, checkpoint, changed):
    folder = changed(checkpoint(**SMALL), lambda scale: scale.float() * 1.3)
    model = read_model(json.loads((folder / "config.json").read_text()))
    assert "no powers of two" in inspect(folder, model).problems[0]
    torch.save(load_file(folder / FILE), folder / "model.pt")  # which only the loader checks
    with pytest.raises(RankError, match="no powers of two"):
        loaded_shards(zygote, folder, 1, load_format="pt")


@pytest.mark.parametrize(
    ("tp", "draft"),
    [
        (2, "dspark"),
        (3, "mtp"),
        *(pytest.param(*case, marks=THOROUGH) for case in [(2, "mtp"), (3, "dspark")]),
    ],
)
def test_nvidias_checkpoint_loads_with_its_mxfp4_draft(zygote, checkpoint, tp, draft):
    folder = checkpoint(draft, **(SMALL if draft == "mtp" else SMALL_DSPARK), **NVIDIA)
    ranks = loaded_shards(zygote, folder, tp, draft)
    assert {"layers.0.ffn.experts.0.w2.weight_scale", "mtp.0.ffn.experts.0.w2.scale"} <= {*ranks[0]}
    assert_rejoins(folder, ranks)


@pytest.mark.parametrize(
    ("tp", "stored", "stated"),
    [
        (3, variants.NVFP4, NVIDIA),
        (1, NVIDIA, variants.NVFP4),
        (3, variants.FP8, {"expert_dtype": None}),
        (1, {}, variants.FP8),
    ],
    ids=["stale ignore", "no ignore", "unlabelled fp8", "mislabelled fp4"],
)
def test_experts_are_built_as_they_are_stored(zygote, checkpoint, changed, tp, stored, stated):
    folder = changed(checkpoint("dspark", **SMALL_DSPARK, **stored), **stated)
    assert_rejoins(folder, loaded_shards(zygote, folder, tp, "dspark"))


def test_an_override_that_the_headers_contradict_is_refused(zygote, checkpoint):
    folder = checkpoint(**SMALL, **variants.FP8)
    assert zygote.run(lambda: bool(engine_config(folder, 3, hf_overrides=dict(variants.FP8))))
    with pytest.raises(RankError, match="stores them as fp8; drop that override"):
        zygote.run(lambda: bool(engine_config(folder, 3, hf_overrides={"expert_dtype": "fp4"})))


@pytest.mark.parametrize(
    ("spoil", "tp", "load_format"),
    [(leave_half_a_hole, 3, "auto"), (write_zeros_over_half, 2, "safetensors")],
)
def test_an_unfinished_download_stops_the_start(
    zygote, checkpoint, changed, spoil, tp, load_format
):
    spoil((folder := changed(checkpoint(**SMALL))) / FILE)
    with pytest.raises(RankError, match=f"^BadInputError: .*{FILE} has zeros in place of weights"):
        zygote.run(lambda: bool(engine_config(folder, tp, load_format=load_format)))
    assert zygote.run(lambda: bool(engine_config(folder, tp, load_format="dummy")))


def test_a_checkpoint_in_the_hubs_cache_is_checked_by_the_workers(zygote, checkpoint, changed):
    """Offline, vLLM takes the cache for a folder; so the test gives the id back afterwards."""
    folder = changed(checkpoint(**SMALL, **variants.FP8))
    repository = folder.parent / "models--someone--tiny"
    snapshot = shutil.copytree(folder, repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    (folder / FILE).unlink()
    (folder / "config.json").write_bytes((checkpoint(**SMALL) / "config.json").read_bytes())

    def on_rank(rank):
        config = engine_config(folder, 1, download_dir=str(folder.parent))
        config.model_config.model = "someone/tiny"
        with joined(rank, config):
            layer = load(config, build(config)).model.layers[0]
        return layer.ffn.experts.routed_experts.w2_weight.dtype

    assert zygote.on_ranks(1, on_rank) == [torch.float8_e4m3fn]
    leave_half_a_hole(snapshot / FILE)
    with pytest.raises(RankError, match=f"{FILE} has zeros in place of weights"):
        zygote.on_ranks(1, on_rank)


def test_a_cut_tokenizer_stops_the_start_with_its_name(zygote, checkpoint, changed):
    os.truncate((folder := changed(checkpoint(**SMALL))) / "tokenizer.json", 999)
    arguments = {"skip_tokenizer_init": False, "reasoning_parser": "deepseek_v4"}
    with pytest.raises(RankError, match=r"tokenizer\.json is not JSON"):
        zygote.run(lambda: bool(engine_config(folder, 3, **arguments)))
    assert zygote.run(lambda: bool(engine_config(folder, 3)))


@pytest.mark.parametrize(
    ("dropped", "said"), [("layers.0.attn.wkv.scale", "lacks layers.0"), ("mtp.", "holds no draft")]
)
def test_missing_tensors_stop_a_size_that_divides(zygote, checkpoint, changed, dropped, said):
    folder, tensors = changed(checkpoint(**SMALL)), load_file(checkpoint(**SMALL) / FILE)
    save_file({name: t for name, t in tensors.items() if dropped not in name}, folder / FILE)
    with pytest.raises(RankError, match=said):
        zygote.run(lambda: bool(engine_config(folder, 2, "mtp")))


def test_scales_that_do_not_divide_are_not_dropped(zygote, checkpoint):
    """As in a quantization whose groups we do not know, and so do not plan."""
    folder = checkpoint(**SMALL, moe_intermediate_size=2080)  # 65 scales in a row of w2

    def scales_loaded(rank):
        from vllm_ds4_overlay.plugin import config as ours

        ours.needs_plan = lambda *_: False
        with joined(rank, engine_config(folder, 2)) as config:
            layer = load(config, build(config)).model.layers[0]
        return int(layer.ffn.experts.routed_experts.w2_weight_scale[0, 0].count_nonzero())

    assert zygote.on_ranks(2, scales_loaded, WITHOUT_PLUGIN) == [32, 32]
    with pytest.raises(RankError, match=r"layers\.0\.ffn.*\[256, 65\] does not divide over 2"):
        zygote.on_ranks(2, scales_loaded)


def test_vllms_custom_all_reduce_gives_the_sum_in_graph_warm_up(zygote, checkpoint):
    """vLLM's class on two ranks. gloo stands in for its compiled kernel."""
    folder = checkpoint(**SMALL)

    def on_rank(rank):
        import torch  # the module's own cannot be pickled
        from vllm.distributed.device_communicators import custom_all_reduce as module

        def kernel(handle, tensor, out, staging, staging_bytes):
            assert staging, "a tensor from outside a graph is not registered with the peers"
            torch.distributed.all_reduce(out.copy_(tensor))

        with joined(rank, engine_config(folder, 2)) as config:
            build(config, device="meta")
        module.custom_ar, module.ops.all_reduce = False, kernel  # so the constructor ends early
        reducer = module.CustomAllreduce(torch.distributed.group.WORLD, "cpu")
        vars(reducer).update(disabled=False, world_size=2, rank=rank.number, max_size=1024)
        vars(reducer).update(buffer_ptrs=[1, 2], register_graph_buffers=lambda: None)
        with reducer.capture():
            total = reducer.custom_all_reduce(torch.arange(4.0) + 10 * rank.number)
            return total.tolist() if reducer._IS_CAPTURING else [math.inf]

    assert numpy.isnan(zygote.on_ranks(2, on_rank, WITHOUT_PLUGIN)).all()  # unwritten memory
    assert zygote.on_ranks(2, on_rank) == [[10, 12, 14, 16]] * 2


@pytest.mark.parametrize("process", ["worker", "engine"])
def test_a_kv_cache_is_offloaded_on_a_python_without_memfd(zygote, checkpoint, tmp_path, process):
    folder = checkpoint(**SMALL)

    def on_rank(rank):
        from vllm.v1.engine.core import EngineCore
        from vllm.v1.kv_offload.cpu import shared_offload_region as module

        def region(name):
            path = str(tmp_path / name)
            return module.SharedOffloadRegion(
                name, 2, None, 4096, 4096, num_segments=2, mmap_path=path
            )

        for name in ("memfd_create", "MFD_CLOEXEC"):
            vars(os).pop(name, None)
        module._MIN_SEGMENT_BYTES = 4096
        EngineCore._initialize_kv_caches = lambda *_: None
        with joined(rank, engine_config(folder, 1)) as config:
            with pytest.raises(AttributeError, match="memfd_create"):
                region("before")
            if process == "worker":
                build(config, device="meta")
            else:
                EngineCore._initialize_kv_caches(None, config)
        os.close(os.memfd_create("as for a table of V4.1", os.MFD_CLOEXEC))
        region("after").base_tensor[4096] = 7
        return (tmp_path / "after.1").read_bytes()[0]

    assert zygote.on_ranks(1, on_rank) == [7]

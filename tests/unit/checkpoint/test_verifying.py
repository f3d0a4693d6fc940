import json
import math
import os
import struct
from dataclasses import replace
from random import Random

import pytest
import torch

from tests.support.checkpoint.commands import run
from tests.support.checkpoint.sparse import planned_tensors, write_file, write_sparse
from tests.support.variants import FP8, NVFP4, UNQUANTIZED
from vllm_ds4_overlay.base.drafts import FIX_BY_MODE, Draft
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.checkpoint import rejoin
from vllm_ds4_overlay.checkpoint.dtypes import TORCH_DTYPES
from vllm_ds4_overlay.checkpoint.headers import INDEX
from vllm_ds4_overlay.checkpoint.inspection import inspect
from vllm_ds4_overlay.checkpoint.source import offline_config
from vllm_ds4_overlay.estimate.footprint import ShardingChoices, shard_plan
from vllm_ds4_overlay.models import read_model
from vllm_ds4_overlay.models.deepseek_v4.tiny import tiny_config
from vllm_ds4_overlay.sharding.plan import Layout, ShardPlan
from vllm_ds4_overlay.sharding.tensors import DTYPE_BYTES

SIZES = {"n_routed_experts": 4, "num_experts_per_tok": 4, "head_dim": 128}
CONFIG = tiny_config(**SIZES)
MODEL, TENSORS = read_model(CONFIG), planned_tensors(CONFIG)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
W2 = "layers.1.ffn.experts.3.w2.weight"


def overwrite(path, start):
    with path.open("r+b") as file:
        file.write(start)


def dangle(path):
    path.unlink()
    path.symlink_to("absent")


def leave_half_a_hole(path):
    size = path.stat().st_size
    os.truncate(path, size // 2)
    os.truncate(path, size)


def write_zeros_over_half(path):
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))


DAMAGE = {
    "missing": (lambda path: path.unlink(), "is missing"),
    "dangling": (dangle, "is missing"),
    "a byte short": (lambda path: os.truncate(path, path.stat().st_size - 1), "is truncated"),
    "cut in its header": (lambda path: os.truncate(path, 100), "is truncated"),
    "empty": (lambda path: os.truncate(path, 0), "is truncated"),
    "pointer": (lambda path: path.write_bytes(POINTER), "is a Git LFS pointer"),
    "web page": (lambda path: path.write_text("<html>" * 99), "has a malformed header"),
    "huge header": (lambda path: overwrite(path, struct.pack("<Q", 1 << 40)), "has a malformed"),
    "never written": (lambda path: overwrite(path, bytes(4096)), "has a malformed header"),
    "half a hole": (leave_half_a_hole, "has zeros in place of weights"),
    "half zeros": (write_zeros_over_half, "has zeros in place of weights"),
}


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_named_once(tmp_path, damage, indexed):
    path, (spoil, said) = write_sparse(tmp_path, CONFIG, TENSORS, 3)[1], DAMAGE[damage]
    if not indexed:
        (tmp_path / INDEX).unlink()
    assert inspect(tmp_path, MODEL).problems == []
    spoil(path)
    (problem,) = inspect(tmp_path, MODEL).problems
    assert problem.startswith(f"{path.name} {said}")


@pytest.mark.parametrize(
    ("instead", "said"),
    [
        ([], f"lacks {W2}"),
        ([(W2, "I8", (256, 512))], "is I8 [256, 512], but its config calls for I8 [256, 1024]"),
        ([(W2, "BF16", (256, 1024))], "is BF16"),
        ([(W2, "I8", (256, 1024)), ("stray", "I8", (1,))], "holds stray"),
        ([(W2, "I8", (256, 1024))] * 2, "is in both"),
    ],
)
def test_a_wrong_tensor_is_named_once(tmp_path, instead, said):
    write_sparse(tmp_path, CONFIG, [*(t for t in TENSORS if t[0] != W2), *instead], 3)
    (problem,) = inspect(tmp_path, MODEL).problems
    assert said in problem


def test_the_draft_is_told_from_the_tensors_whatever_the_config_says(tmp_path):
    write_sparse(tmp_path, CONFIG, planned_tensors(tiny_config(Draft.DSPARK, **SIZES)), 1)
    found = inspect(tmp_path, MODEL)
    assert found.draft == "dspark" and len(found.problems) == 1
    assert inspect(tmp_path, MODEL, with_draft=False).problems == []
    write_sparse(tmp_path, CONFIG, [t for t in TENSORS if not t[0].startswith("mtp.")], 1)
    found = inspect(tmp_path, MODEL)
    assert (found.draft, found.problems, len(found.notes)) == (None, [], 1)
    write_sparse(tmp_path, CONFIG, TENSORS[:-1], 1)
    assert "lacks mtp.0." in inspect(tmp_path, MODEL).problems[0]


def test_only_the_files_that_vllm_reads_are_checked(tmp_path):
    write_sparse(tmp_path, CONFIG, TENSORS, 2)
    write_file(tmp_path / "left-over.safetensors", [("stray", "I8", (1,))])
    assert inspect(tmp_path, MODEL).problems == []
    for placed in ([], {"a": 1}, {"a": "../elsewhere.safetensors"}):
        (tmp_path / INDEX).write_text(json.dumps({"weight_map": placed}))
        with pytest.raises(BadInputError, match=INDEX):
            inspect(tmp_path, MODEL)


def test_the_command_exits_1_for_a_bad_checkpoint_and_2_for_none(tmp_path):
    assert run("verify", tmp_path, "--tp", 3).returncode == 2
    paths = write_sparse(tmp_path, CONFIG, TENSORS, 48)
    assert (
        "holds the MTP draft and no DSpark"
        in run("verify", tmp_path, "--tp", 3, "--draft", "dspark").stdout
    )
    for path in paths:
        path.write_bytes(POINTER)
    done = run("verify", tmp_path, "--tp", 3, "--json", "--deep")
    (problem,) = json.loads(done.stdout)["problems"]
    assert done.returncode == 1 and "and 44 more: each is a Git LFS pointer" in problem


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "it is empty"),
        (b'{"model": {"vocab": {"a', "is not JSON"),
        (b"\n<!DOCTYPE html><html>", "it is a web page"),
        (bytes(999), "is not JSON"),
        (POINTER, "Git LFS pointer"),
    ],
)
def test_a_damaged_tokenizer_is_named(tmp_path, name, content, said):
    (tmp_path / name).write_bytes(content)
    problem = inspect(tmp_path, None).problems[-1]
    assert problem.startswith(name) and said in problem


def test_an_error_reply_saved_as_the_tokenizer_is_named(tmp_path):
    (tmp_path / "tokenizer.json").write_text('{"error": "Invalid credentials"}')
    assert "tokenizer.json holds no tokenizer" in inspect(tmp_path, None).problems[-1]


def test_the_files_that_macos_adds_are_not_weights(tmp_path):
    paths = write_sparse(tmp_path, CONFIG, TENSORS, 2)
    (tmp_path / INDEX).unlink()
    for name in ("model.safetensors", paths[0].name):
        (tmp_path / f"._{name}").write_bytes(b"\0\5\26\7Mac OS X")
    assert inspect(tmp_path, MODEL).problems == []


MIXED = {"quantization_config": NVFP4["quantization_config"] | {"ignore": ["head", "mtp.*"]}}
FORMATS = {"mxfp4": {}, "fp8": FP8, "nvfp4": NVFP4, "nvfp4 with an mxfp4 draft": MIXED}
SMALL = {"n_routed_experts": 2, "num_experts_per_tok": 2, "head_dim": 128}


@pytest.mark.parametrize("stored", FORMATS)
def test_the_headers_decide_the_format_whatever_the_config_says(tmp_path, stored):
    right = tiny_config(**SMALL, **FORMATS[stored])
    write_sparse(tmp_path, right, planned_tensors(right), 7)
    for stated in FORMATS:
        config = tiny_config(**SMALL, **FORMATS[stated])
        (tmp_path / "config.json").write_text(json.dumps(config))
        found = inspect(tmp_path, read_model(config))
        assert found.problems == [] and len(found.notes) == (stated != stored)
        planned = read_model(offline_config(str(tmp_path)))
        assert found.model == planned == read_model(right)


@pytest.mark.parametrize(("stored", "stated"), [(UNQUANTIZED, {}), (FP8, UNQUANTIZED)])
def test_a_config_that_no_key_can_mend_gets_one_line(tmp_path, stored, stated):
    write_sparse(tmp_path, CONFIG, planned_tensors(tiny_config(**SMALL, **stored)), 1)
    (problem,) = inspect(tmp_path, read_model(tiny_config(**SMALL, **stated))).problems
    assert "use the quantization_config that was released" in problem


def test_a_compressed_draft_fails_unless_it_is_left_out(tmp_path):
    config = CONFIG | {"compress_ratios": [0, 4, 128, 4, 4]}
    write_sparse(tmp_path, config, TENSORS, 1)
    done = run("verify", tmp_path, "--tp", 2)
    assert done.returncode == 1 and "compress_ratios[4] is 4" in done.stdout
    assert run("verify", tmp_path, "--tp", 2, "--draft", "none").returncode == 0


def test_a_draft_is_not_said_to_be_absent_while_its_file_is(tmp_path):
    drafted = [tensor for tensor in TENSORS if tensor[0].startswith("mtp.")]
    paths = write_sparse(tmp_path, CONFIG, [t for t in TENSORS if t not in drafted], 2)

    def verdict():
        return inspect(tmp_path, MODEL).verdict(True, Draft.MTP, FIX_BY_MODE)

    assert verdict() == ["it holds no draft; set MODE=standard-mtp0"]
    paths[1].unlink()
    assert verdict() == [f"{paths[1].name} is missing; resume the download"]


def test_a_lack_of_memory_is_said_in_one_line(tmp_path, monkeypatch):
    write_sparse(tmp_path, CONFIG, TENSORS[:1], 1)
    monkeypatch.setattr(
        "vllm_ds4_overlay.checkpoint.inspection.read_header", lambda _: bytes(2**60)
    )
    done = run("verify", tmp_path, "--tp", 3)
    assert done.returncode == 1 and "too little memory" in done.stderr


def test_a_layout_that_only_vllm_knows_passes_at_a_size_that_divides(tmp_path):
    name = "layers.1.attn.wo_a"
    mixed = CONFIG["quantization_config"] | {"ignored_layers": [name]}
    others = [tensor for tensor in TENSORS if not tensor[0].startswith(name)]
    tensors = [*others, (f"{name}.weight", "BF16", (1024, 4096))]
    write_sparse(tmp_path, CONFIG | {"quantization_config": mixed}, tensors, 1)
    assert [run("verify", tmp_path, "--tp", tp).returncode for tp in (2, 3)] == [0, 1]


@pytest.mark.parametrize("variant", [{}, FP8, NVFP4, UNQUANTIZED], ids=range(4))
def test_every_format_rejoins_in_pieces(variant, monkeypatch):
    monkeypatch.setattr(rejoin, "_PIECE_BYTES", 40_000)
    model = read_model(tiny_config(head_dim=128, **variant))
    plan = shard_plan(model, ShardingChoices(7, layout=Layout.PADDED))
    specs = [spec for spec in model.target_tensors if spec.split and spec.layer in (None, 0)]
    assert len(specs) >= 12
    for spec in specs:
        size = math.prod(spec.shape) * DTYPE_BYTES[spec.dtype]
        stored = torch.frombuffer(
            bytearray(Random(0).randbytes(size)), dtype=TORCH_DTYPES[spec.dtype]
        )
        assert rejoin.rejoin_fault(stored.view(spec.shape), spec, plan) is None, spec.name


def test_deep_catches_a_wrong_plan_and_a_wrong_loader(monkeypatch):
    plan, load = shard_plan(MODEL, ShardingChoices(3)), rejoin.load_shard
    spec = next(spec for spec in MODEL.target_tensors if spec.name.endswith("attn_sink"))
    tensor = torch.arange(1.0, 65.0)
    assert rejoin.rejoin_fault(tensor, spec, plan) is None

    def with_shards(change):
        class Wrong(ShardPlan):
            def shards(self, dim, layer=0):
                return tuple(map(change, super().shards(dim, layer)))

        return rejoin.rejoin_fault(tensor, spec, Wrong(plan.dimensions, plan.parallel))

    assert "rank 1's part" in with_shards(lambda shard: replace(shard, start=0))
    assert "hold 63 of its 64" in with_shards(
        lambda s: replace(s, length=s.length - (s.stop == 64))
    )
    monkeypatch.setattr(rejoin, "load_shard", lambda to, *rest: load(to[: rest[2].length], *rest))
    assert "rank 2's padding" in rejoin.rejoin_fault(tensor, spec, plan)


def test_another_quantization_has_its_files_checked_at_a_size_that_divides(tmp_path):
    config = CONFIG | {"quantization_config": {"quant_method": "compressed-tensors"}}
    (path,) = write_sparse(tmp_path, config, [("weight_packed", "I8", (999, 999))], 1)
    assert [run("verify", tmp_path, "--tp", tp).returncode for tp in (2, 3)] == [0, 2]
    leave_half_a_hole(path)
    assert "has zeros" in run("verify", tmp_path, "--tp", 2).stdout

"""Zeros that a download left are found, and a checkpoint's own are not."""

import json
import math
import os
import shutil
import subprocess
from contextlib import contextmanager
from random import Random

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save, save_file

from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.checkpoint.headers import read_header
from vllm_ds4_overlay.checkpoint.inspection import inspect
from vllm_ds4_overlay.sharding.tensors import DTYPE_BYTES

KIB, MIB = 1 << 10, 1 << 20
FILE = "model.safetensors"


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    return shutil.copytree(checkpoint(), tmp_path_factory.mktemp("zeros") / "tiny")


@contextmanager
def zeroed(path, start, length):
    with path.open("r+b", buffering=0) as file:
        kept = os.pread(file.fileno(), length, start)
        os.pwrite(file.fileno(), bytes(len(kept)), start)
        try:
            yield
        finally:
            os.pwrite(file.fileno(), kept, start)


def is_unfinished(folder, **options):
    problems = inspect(folder, None, with_tokenizer=False, **options).problems
    assert all(problem.startswith(f"{FILE} has zeros") for problem in problems)
    return bool(problems)


@settings(max_examples=40)
@given(piece=st.sampled_from([64 * KIB, MIB, 10 * MIB]), data=st.data())
def test_any_piece_that_a_downloader_skipped_is_found(folder, piece, data):
    first = read_header(folder / FILE).data_start // piece + 1
    number = data.draw(st.integers(first, (folder / FILE).stat().st_size // piece - 1))
    with zeroed(folder / FILE, number * piece, piece):
        assert is_unfinished(folder)


@settings(max_examples=25)
@given(missing=st.integers(4 * KIB, 80 * MIB))
def test_a_download_that_stopped_anywhere_is_found(folder, missing):
    with zeroed(folder / FILE, (folder / FILE).stat().st_size - missing, missing):
        assert is_unfinished(folder)


def test_a_hole_of_one_page_is_found(checkpoint, tmp_path):
    path = shutil.copy(checkpoint() / FILE, tmp_path)
    assert not is_unfinished(tmp_path)
    punch = ["fallocate", "--punch-hole", "--offset", str(50 * MIB + 8 * KIB), "--length", "4096"]
    subprocess.run([*punch, path], check=True)
    assert is_unfinished(tmp_path)


def test_only_deep_is_sure_to_find_a_short_run_in_a_large_checkpoint(folder, monkeypatch):
    monkeypatch.setattr("vllm_ds4_overlay.checkpoint.zeros._SAMPLES", 8)
    with zeroed(folder / FILE, 50 * MIB, 64 * KIB):
        assert not is_unfinished(folder) and is_unfinished(folder, deep=True)


def test_a_file_of_one_tensor_that_was_never_written_is_found(tmp_path):
    save_file({"embed.weight": torch.zeros(640, 256)}, tmp_path / FILE)
    assert is_unfinished(tmp_path)


def test_a_checkpoints_own_zeros_pass_also_as_holes(checkpoint, tmp_path):
    tensors = {name: tensor.clone() for name, tensor in load_file(checkpoint() / FILE).items()}
    for name, tensor in tensors.items():
        if name.endswith(("bias", "_base", "hc_head_fn")) or "layers.1.ffn.experts.3." in name:
            tensor.view(torch.uint8).zero_()
    tensors["embed.weight"][-200:] = tensors["head.weight"][300:500] = 0  # unused tokens
    tensors["layers.0.attn.wq_b.weight"].view(torch.uint8)[-4096:] = 0  # padded heads
    save_file(tensors, tmp_path / FILE)
    assert not is_unfinished(tmp_path)
    subprocess.run(["fallocate", "--dig-holes", tmp_path / FILE], check=True)
    assert (tmp_path / FILE).stat().st_blocks * 512 < (tmp_path / FILE).stat().st_size - MIB
    assert not is_unfinished(tmp_path)


@pytest.mark.parametrize("seed", range(4))
def test_zeros_among_sparse_numbers_are_a_checkpoints_own(tmp_path, seed):
    """In Flash's shapes: a nearly dead FP4 expert, and unused tokens beside one of expert 0."""
    generator = torch.Generator().manual_seed(seed)
    dead, dense = torch.randint(1, 256, (2, 2048, 2048), dtype=torch.uint8, generator=generator)
    dead *= torch.rand(dead.shape, generator=generator) < 2e-5
    table = torch.randint(1, 256, (129280, 6), generator=generator)
    table[-2000:-100], table[-2001, -2:], table[-100, 0] = 0, 0, 0
    save_file({"tid2eid": table, "w1": dead, "w2": dense.clone()}, tmp_path / FILE)
    assert not is_unfinished(tmp_path, deep=True)
    subprocess.run(["fallocate", "--dig-holes", tmp_path / FILE], check=True)
    assert not is_unfinished(tmp_path)
    with zeroed(tmp_path / FILE, (tmp_path / FILE).stat().st_size - MIB - 999, 100_000):
        assert is_unfinished(tmp_path)


TABLES = {
    "embed.weight": ("BF16", 256, 4096),
    "layers.1.engram.embed.scale": ("F8_E8M0", 40_000, 8),
    "layers.1.engram.embed.weight": ("F8_E4M3", 4096, 256),
}
EXPERTS = {f"layers.1.ffn.experts.{n}.w{m}.weight": ("I8", 96, 2048) for n in (0, 1) for m in "123"}


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    """shard(tensors, data_start) is a file with the releases' rows, and where each tensor lies."""
    path = tmp_path_factory.mktemp("shard") / FILE

    def shard(tensors, data_start):
        header, data = {}, bytearray()
        for name, (dtype, *shape) in tensors.items():
            begin, values = len(data), Random(name).randbytes(math.prod(shape) * DTYPE_BYTES[dtype])
            data += values.replace(b"\0", b"\x7f") if dtype == "F8_E8M0" else values
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, len(data)]}
        encoded = json.dumps(header).encode().ljust(data_start - 8)
        path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)
        return path, {n: [data_start + at for at in t["data_offsets"]] for n, t in header.items()}

    return shard


LAYOUTS = st.sampled_from([TABLES, TABLES | EXPERTS])
DATA_STARTS = st.sampled_from([4 * KIB, 8 * KIB]) | st.integers(128, 1024).map(lambda n: 8 * n)


@given(data_start=DATA_STARTS, first=st.sampled_from([*EXPERTS]))
@settings(max_examples=20)
def test_zeroed_experts_may_end_a_shard_and_other_tensors_may_not(shard, data_start, first):
    path, places = shard(TABLES | EXPERTS, data_start)
    assume(places[first][0] % (64 * KIB))
    with zeroed(path, places[first][0], 99 * MIB):
        assert not is_unfinished(path.parent)
    with zeroed(path, places["layers.1.engram.embed.weight"][0], 99 * MIB):
        assert is_unfinished(path.parent)


@given(LAYOUTS, DATA_STARTS, st.sampled_from([*TABLES]), st.data())
@settings(max_examples=70)
def test_any_unused_rows_of_a_table_pass(shard, tensors, data_start, name, data):
    path, places = shard(tensors, data_start)
    (begin, end), rows = places[name], tensors[name][1]
    row, count = (end - begin) // rows, data.draw(st.integers(rows // 4, rows // 2 - 1))
    first = data.draw(st.sampled_from([0, rows - count]) | st.integers(0, rows - count))
    start, stop = begin + first * row, begin + (first + count) * row
    assume(-start % (64 * KIB) > 7 and stop % MIB > 7)  # or a download could leave the same bytes
    with zeroed(path, start, stop - start):
        assert not is_unfinished(path.parent)


@given(LAYOUTS, DATA_STARTS, st.integers(1, 53), st.sampled_from([1, 2, 16, 999]))
@settings(max_examples=70)
def test_skipped_pieces_are_found_however_the_rows_lie(shard, tensors, data_start, first, pieces):
    path, _ = shard(tensors, data_start)
    assume(first * 64 * KIB + 4 * KIB < path.stat().st_size)
    with zeroed(path, first * 64 * KIB, pieces * 64 * KIB):
        assert is_unfinished(path.parent)


@given(DATA_STARTS, st.integers(2, 230), st.integers(1, 3))
@settings(max_examples=40)
def test_a_segment_that_stopped_after_some_pages_is_found(shard, data_start, pages, segment):
    path, _ = shard(TABLES | EXPERTS, data_start)
    with zeroed(path, (segment - 1) * MIB + pages * 4 * KIB, MIB - pages * 4 * KIB):
        assert is_unfinished(path.parent)


def test_the_user_can_vouch_for_zeros(folder, monkeypatch):
    monkeypatch.setenv("DS4_ALLOW_ZEROS", "1")
    with zeroed(folder / FILE, 50 * MIB, MIB):
        assert not is_unfinished(folder)


SMALL = save(
    {"a": torch.ones(2, 3), "b": torch.ones(5, dtype=torch.int8), "c": torch.ones(0)},
    metadata={"format": "pt"},
)


@settings(max_examples=300)
@given(at=st.integers(0, len(SMALL) - 1), byte=st.sampled_from(b'\0\x08 "[],-0123489\xff'))
def test_a_header_that_safetensors_reads_is_read_alike(tmp_path_factory, at, byte):
    path = tmp_path_factory.getbasetemp() / "changed.safetensors"
    path.write_bytes(SMALL[:at] + bytes([byte]) + SMALL[at + 1 :])
    try:
        ours = {name: list(tensor.shape) for name, tensor in read_header(path).tensors.items()}
    except Ds4Error:
        ours = None
    try:
        with safe_open(path, framework="pt") as file:
            assert ours == {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
    except SafetensorError as error:
        # We do not judge the metadata, nor the names of formats that we do not know.
        assert ours is None or "invalid JSON" in str(error) or "UTF-8" in str(error)

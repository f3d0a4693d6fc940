"""`pytest -m gpu`: real `vllm serve` on real kernels, with all ranks on one GPU."""

import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.gpu_checks.shared import Shared, marlin_or_humming
from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.lab.demo import one_gpu
from vllm_ds4_overlay.lab.demo.run import speculative_flags

pytestmark = pytest.mark.serve
VOCAB = 640


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return Shared(tmp_path_factory)


@contextmanager
def showing_its_log(starting):
    with starting as server:
        try:
            yield server
        finally:
            print(server.log()[-20_000:])


def judge(shared, folder, tp, flags=(), env=None):
    """The first test to come here also starts stock vLLM, beside its own server."""
    from vllm_ds4_overlay.lab.demo.oracle import Oracle

    def ask_stock():
        with showing_its_log(one_gpu.stock_server(right)) as server:
            return one_gpu.ask(server, 1, VOCAB)

    right = shared.checkpoint()
    with ThreadPoolExecutor() as pool:
        stock = pool.submit(shared.once, "stock", ask_stock)
        with showing_its_log(one_gpu.sharing_server(folder, tp, flags, env or {})) as server:
            answers, log = one_gpu.ask(server, tp, VOCAB), server.log()
    return *one_gpu.compare(Oracle(right).errors, stock.result(), answers, tp), log


def case(name, tp, *values, first=False):
    """scripts/gpu-checks starts the `first` ones at once, and they fill the compilers' caches."""
    return pytest.param(tp, *values, id=name, marks=pytest.mark.gpu(ranks=tp, first=first))


@pytest.mark.parametrize(
    ("tp", "draft", "env", "logged"),
    [
        case("TP3 DSpark", 3, Draft.DSPARK, {}, "heads 64 -> 72", first=True),
        case(
            "TP5 MTP, padded, without P2P",
            *(5, Draft.MTP, {"DS4_LAYOUT": "padded", "DS4_ALLREDUCE_P2P": "0"}, "ranks: host"),
            first=True,
        ),
        case("TP7 DSpark", 7, Draft.DSPARK, {}, "heads 64 -> 112"),
        case("TP3 eager", 3, None, {}, "heads 64 -> 72"),
    ],
)
def test_real_kernels_match_stock_vllms_error(shared, tp, draft, env, logged):
    flags = speculative_flags(draft) if draft else ["--enforce-eager"]
    folder = shared.checkpoint(draft or Draft.DSPARK)
    verdict, long_passed, log = judge(shared, folder, tp, flags, env)
    assert logged in log and "-shot to 256 KiB" in log
    assert ("DS4 plan for the draft" in log) == ("Graph capturing finished" in log) == bool(draft)
    assert verdict.passed, verdict.describe(tp)
    assert long_passed


@pytest.mark.parametrize(
    ("tp", "draft"), [case("TP3", 3, Draft.DSPARK, first=True), case("TP8", 8, Draft.MTP)]
)
def test_the_ampere_path_matches_the_error_of_the_cards_own_kernels(shared, tp, draft):
    """On Hopper those are FlashMLA and DeepGEMM. On Ampere itself, this only compares sizes."""
    flags = [*speculative_flags(draft), "--moe-backend", marlin_or_humming()]
    folder = shared.checkpoint(draft)
    verdict, long_passed, log = judge(shared, folder, tp, flags, {"DS4_AMPERE": "1"})
    assert "Graph capturing finished" in log and "DS4 attention: the Ampere path" in log
    assert verdict.passed, verdict.describe(tp)
    assert long_passed


@pytest.mark.gpu(ranks=3)
def test_one_ranks_scales_off_by_one_group_fail(shared, tmp_path):
    folder = shutil.copytree(shared.checkpoint(), tmp_path / "model")
    tensors = load_file(shared.checkpoint() / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name and name.endswith("w2.scale")]:
        tensors[name] = tensors[name].clone()
        middle_third = tensors[name].view(torch.uint8)[:, 24:44]
        middle_third.copy_(middle_third.roll(1, dims=1))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    verdict, *_ = judge(shared, folder, 3, ["--enforce-eager"])
    assert verdict.stock_error < verdict.STOCK_CEILING
    assert verdict.limit < verdict.error < math.inf

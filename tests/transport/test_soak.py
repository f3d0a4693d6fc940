"""The soak: short on CPUs, and in full for owners of GPUs (`pytest -m multi_gpu`)."""

from dataclasses import replace

import pytest
import torch

from tests.transport.on_ranks import TIMEOUT, on_ranks
from tests.transport.programs import edited_csrc, need
from vllm_ds4_overlay.transport import AllReduce, Settings, compiler
from vllm_ds4_overlay.transport.soak import soak, soak_rank

ON_CPU = Settings(max_size=100_000, placements=("push", "host"), selftest_timeout=100)
GPUS = torch.cuda.device_count()

STORE = "*static_cast<volatile Word*>(&to->word) = pack.word;"
TORN_STORE = """
  static u32 chance = 1;
  for (u32 i = 0; i < 4; ++i) {
    chance = chance * 1664525 + 1013904223;
    __atomic_store_n(reinterpret_cast<u32*>(to) + i, pack.word[i], __ATOMIC_RELAXED);
    if (chance >> 18 == 0) usleep(20);
  }
"""


def verdicts(report):
    return {name: result.get("reason", "passed") for name, result in report["placements"].items()}


@need("g++")
@pytest.mark.parametrize(("world", "on"), [(7, "cpu"), (16, "cpu-threads")])
def test_a_round_passes(world, on):
    report = soak(world, on, ON_CPU, rounds=1, seed=world, timeout=TIMEOUT)
    assert verdicts(report) == {"push": "passed", "host": "passed"}
    launches = report["placements"]["host"]["launches"]
    assert {kind: 16 * count for kind, count in launches.items()} == {
        "eager": 3072,
        "graph": 4352,
        "two_streams": 512,
    }


def soak_from(team, device, sources):
    compiler.bundled = lambda _: sources
    return soak_rank(team, device, settings=ON_CPU, rounds=1, seed=0)


@need("g++")
def test_it_passes_with_stores_that_tear_and_stall(tmp_path):
    sources = edited_csrc(tmp_path, ("machine_host.h", STORE, TORN_STORE))
    assert set(verdicts(on_ranks(soak_from, sources=sources)[0]).values()) == {"passed"}


@need("g++")
def test_it_fails_on_a_fault_that_the_self_test_does_not_reach(tmp_path):
    sources = edited_csrc(tmp_path, ("tensor.h", "tail[i] = pack", "tail[i] = (i == 6) + pack"))
    for reason in verdicts(on_ranks(soak_from, sources=sources)[0]).values():
        assert "gave a wrong sum" in reason and "self-test" not in reason


@pytest.mark.multi_gpu
@pytest.mark.skipif(GPUS < 2, reason=f"needs at least 2 GPUs; found {GPUS}")
@pytest.mark.parametrize("single_channel", [False, True])
def test_the_full_soak_on_every_gpu(owners_settings, single_channel):
    settings = replace(owners_settings, single_channel=single_channel)
    report = soak(min(GPUS, 16), "gpus", settings, rounds=16, seed=0, timeout=1800)
    print(verdicts(report))
    assert report["passed"], verdicts(report)


def as_vllm_calls_it(team, device, settings):
    def steps(tensor):
        for _ in range(3):
            tensor = reducer.all_reduce(tensor) % 5
        return tensor

    with AllReduce(team.group, device, settings=settings) as reducer:
        tensor = torch.zeros(8, 4096, dtype=torch.bfloat16, device=device)
        steps(tensor)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replayed = steps(tensor)
        reducer.serving()
        for value in range(1, 5):
            tensor.fill_(value)
            graph.replay()
            for result in (replayed, steps(tensor)):
                assert (result == value * team.size**3 % 5).all()
            reducer.check()
        del graph  # NCCL cannot shut down while a graph holds its kernels.
        return reducer.describe()


@pytest.mark.multi_gpu
@pytest.mark.skipif(GPUS < 2, reason=f"needs at least 2 GPUs; found {GPUS}")
def test_the_tuned_all_reduce_under_expandable_segments(owners_settings, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    (line,) = set(on_ranks(as_vllm_calls_it, min(GPUS, 16), "gpus", settings=owners_settings))
    print(line)
    assert "failed" not in line

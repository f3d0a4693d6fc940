"""The soak, on CPUs. test_gpus.py has the full one."""

import pytest

from tests.support.transport.on_ranks import TIMEOUT, on_ranks
from tests.support.transport.programs import compile_quickly, edited_csrc, need
from vllm_ds4_overlay.transport import AllReduceSettings, compiler
from vllm_ds4_overlay.transport.tools.soak import soak, soak_rank

ON_CPU = AllReduceSettings(max_size=100_000, placements=("push", "host"), selftest_timeout=100)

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
@pytest.mark.parametrize(
    ("world", "on"),
    # Seven processes sum exactly in test_all_reduce.py, and the soak runs on processes below.
    [(16, "cpu-threads"), pytest.param(7, "cpu", marks=pytest.mark.thorough)],
)
def test_a_round_passes(world, on):
    report = soak(world, on, ON_CPU, rounds=1, seed=world, timeout=TIMEOUT)
    assert verdicts(report) == {"push": "passed", "host": "passed"}
    launches = report["placements"]["host"]["launches"]
    assert {kind: 16 * count for kind, count in launches.items()} == {
        "eager": 3072,
        "graph": 4352,
        "two_streams": 512,
    }


def soak_from(group, device, sources):
    compiler.bundled = lambda _: sources
    compile_quickly(sources.parent)
    return soak_rank(group, device, settings=ON_CPU, rounds=1, seed=0)


@need("g++")
def test_it_passes_with_stores_that_tear_and_stall(tmp_path):
    sources = edited_csrc(tmp_path, ("machine_host.h", STORE, TORN_STORE))
    assert set(verdicts(on_ranks(soak_from, sources=sources)[0]).values()) == {"passed"}


@need("g++")
def test_it_fails_on_a_fault_that_the_self_test_does_not_reach(tmp_path):
    sources = edited_csrc(tmp_path, ("tensor.h", "tail[i] = pack", "tail[i] = (i == 6) + pack"))
    for reason in verdicts(on_ranks(soak_from, sources=sources)[0]).values():
        assert "gave a wrong sum" in reason and "self-test" not in reason

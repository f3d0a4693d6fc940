"""`AllReduce` on real processes, when nothing goes wrong."""

import json
import os
import shutil
import stat
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support.transport.on_ranks import forced, on_ranks, sums_correctly
from tests.support.transport.programs import need
from vllm_ds4_overlay.base.cache import cache_path
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.transport import AllReduce, AllReduceError, AllReduceSettings, compiler
from vllm_ds4_overlay.transport.all_reduce import StockAllReduce
from vllm_ds4_overlay.transport.communicator import FORMAT_OF
from vllm_ds4_overlay.transport.selftest import patterns

pytestmark = need("g++")


class CountingFallback(StockAllReduce):
    def __init__(self, group):
        super().__init__(group.process_group, torch.device("cpu"))
        self.calls = 0

    def __call__(self, tensor):
        self.calls += 1
        return super().__call__(tensor)

    def serves(self, reducer, tensor):
        before = self.calls
        result = reducer.all_reduce(tensor)
        assert torch.equal(result, tensor * dist.get_world_size())
        return self.calls > before


def bytes_of(tensor):
    return tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int32).numpy().tobytes()


def reduce_cases(group, device, cases):
    with torch.inference_mode(), forced(group) as reducer:
        torch.set_flush_denormal(group.rank == 1)  # One rank's mode must not change anyone's bits.
        results = []
        for index, (dtype, terms, layout) in enumerate(cases):
            tensor = torch.from_numpy(terms[group.rank].copy().view(np.uint8)).view(dtype)
            if index % group.size == group.rank:  # Ranks differ in layout, and must not in route.
                padded = torch.zeros(2 * len(tensor) + 1, dtype=dtype)
                view = padded[1::2] if layout == "strided" else padded[1 : 1 + len(tensor)]
                tensor = view.copy_(tensor)
            result = reducer.all_reduce(tensor)
            unchanged = bytes_of(tensor)
            assert unchanged == terms[group.rank].tobytes()
            tensor.zero_()  # The input is the caller's again at once.
            results.append(result)
        return [bytes_of(result) for result in results]


@pytest.mark.parametrize("world", [2, 3, 5, 7])
def test_every_rank_gets_the_same_exact_bits(world):
    cases = []

    @settings(derandomize=True, database=None, deadline=None, phases=[Phase.generate])
    @given(
        st.sampled_from(list(FORMAT_OF)),
        st.integers(1, 70) | st.integers(1, 16000),
        st.integers(0, 1000),
        st.sampled_from(["strided", "unaligned"]),
    )
    def collect(dtype, numel, seed, layout):
        cases.append((dtype, patterns.mixed_terms(dtype, numel, world, seed), layout))

    collect()
    expected = [patterns.exact_sum(terms, dtype).tobytes() for dtype, terms, _ in cases]
    assert all(results == expected for results in on_ranks(reduce_cases, world, cases=cases))


def who_serves(group, device, **sizes):
    fallback = CountingFallback(group)
    with forced(group, fallback, **sizes) as reducer:
        tensors = {
            "scalar": torch.tensor(2.0),
            "empty": torch.ones(0, 4),
            "below": torch.ones(32767, dtype=torch.bfloat16),
            "exactly": torch.arange(32768).reshape(4096, 8).T.remainder(8).bfloat16(),
            "above": torch.ones(32769, dtype=torch.bfloat16),
            "integers": torch.ones(16384, dtype=torch.int32),
            "doubles": torch.ones(8192, dtype=torch.float64),
        }
        ours = {name for name, tensor in tensors.items() if not fallback.serves(reducer, tensor)}
        return ours, reducer.describe()


def test_other_sizes_and_dtypes_go_to_the_fallback():
    ours, _ = on_ranks(who_serves)[0]
    assert ours == {"scalar", "below", "exactly"}


def test_64_kib_to_64_kib_serves_that_size_alone():
    ours, line = on_ranks(who_serves, min_size=65536)[0]
    assert ours == {"exactly"}
    assert "gloo below 64 KiB, host " in line and "to 64 KiB, gloo above (sizes set by hand" in line


def decode_64_streams(group, device):
    fallback, largest = CountingFallback(group), 3 * 2**20
    settings = {"min_size": largest // 4, "max_size": largest}
    with forced(group, fallback, **settings) as reducer:
        sizes = (largest // 4, largest // 3 + 4, largest, largest + 4)
        tensors = (torch.arange(size // 4, dtype=torch.float32) for size in sizes)
        return [fallback.serves(reducer, tensor) for tensor in tensors], reducer.describe()


def test_sizes_beyond_the_room_for_one_shot_go_by_two_shot():
    to_the_fallback, line = on_ranks(decode_64_streams)[0]
    assert to_the_fallback == [False, False, False, True]
    assert "host two-shot to 3 MiB, gloo above" in line


def test_a_maximum_of_zero_turns_the_kernel_off():
    assert on_ranks(who_serves, 2, max_size=0)[0] == (
        set(),
        "all-reduce on 2 ranks: gloo for every size (DS4_ALLREDUCE_MAX_SIZE is 0)",
    )


def move_the_cache(group, folder):
    """To a folder that has the compiled kernel, and no timings."""
    if group.rank == 0:
        compiler.host_library(group.size)
        timings = shutil.ignore_patterns("routes-*")
        shutil.copytree(cache_path(""), folder / "vllm-ds4", ignore=timings)
    group.gather(None)
    os.environ["XDG_CACHE_HOME"] = str(folder)


def start_four_times(group, device, cache):
    def start(**settings):
        with AllReduce(
            group.process_group, device, settings=AllReduceSettings(**settings)
        ) as reducer:
            assert sums_correctly(reducer, group)
            return reducer.describe()

    move_the_cache(group, cache)
    lines = [start(), start(), start(retune=True)]
    if group.rank == 0:
        (saved,) = cache.glob("vllm-ds4/routes-*.json")
        saved.write_text('{"1": [')
    return [*lines, start()]


def test_timings_are_shared_cached_and_redone_when_damaged(tmp_path):
    first, *others = on_ranks(start_four_times, 2, cache=tmp_path)
    assert others == [first]
    assert [line.rpartition("(")[2] for line in first] == [
        "timed now)",
        "cached timings)",
        "timed now)",
        "timed now)",
    ]
    assert first[0].rpartition("(")[0] == first[1].rpartition("(")[0]


def obey_saved_timings(group, device, cache):
    move_the_cache(group, cache)
    fallback = CountingFallback(group)
    AllReduce(group.process_group, device, fallback=fallback).close()
    if group.rank == 0:
        (saved,) = cache.glob("vllm-ds4/routes-*.json")
        timings = json.loads(saved.read_text())
        for size, times in timings.items():
            times["fallback"] = 1000.0 if size == "8192" else 0.0
        saved.write_text(json.dumps(timings))
    with AllReduce(group.process_group, device, fallback=fallback) as reducer:
        return [fallback.serves(reducer, torch.ones(numel)) for numel in (1024, 2048, 4096)]


def test_the_kernel_serves_only_where_it_was_timed_faster(tmp_path):
    assert on_ranks(obey_saved_timings, 2, cache=tmp_path) == [[True, False, True]] * 2


def segments():
    views = {path: str(path.resolve()) for path in Path("/proc/self/fd").iterdir()}
    return [path for path, target in views.items() if "vllm-ds4-all-reduce" in target]


def live_and_close(group, device):
    threads = threading.active_count()
    with forced(group) as reducer:
        modes = {(stat.S_IMODE(path.stat().st_mode), path.stat().st_nlink) for path in segments()}
        assert sums_correctly(reducer, group)
        with pytest.raises(BadInputError, match="for cpu, not for meta"):
            reducer.all_reduce(torch.ones(4, device="meta"))
    reducer.close()
    with pytest.raises(AllReduceError, match="closed"):
        reducer.all_reduce(torch.ones(4))
    return modes, segments(), threading.active_count() - threads


def test_shared_memory_is_private_and_nameless_and_close_leaves_nothing():
    """With no name in any file system, there is nothing that a crash could leave behind."""
    assert on_ranks(live_and_close) == [({(0o600, 0)}, [], 0)] * 3


def two_groups(group, device):
    groups = [dist.new_group(ranks) for ranks in ([0, 2, 4], [1, 3], [0, 1, 2, 3, 4])]
    part, everyone = (
        AllReduce(group, device, settings=AllReduceSettings(max_size=64))
        for group in (groups[group.rank % 2], groups[2])
    )
    own = torch.tensor([10.0**group.rank])
    return [reducer.all_reduce(own).item() for reducer in (part, everyone, part)]


def test_subgroups_do_not_mix():
    even, odd = [10101, 11111, 10101], [1010, 11111, 1010]
    assert on_ranks(two_groups, 5) == [even, odd, even, odd, even]

"""Start-up with something wrong on one rank: all ranks go on, or all fall back and say why."""

import ctypes
import os
import resource
import time
from dataclasses import replace
from pkgutil import resolve_name

import pytest
import torch

from tests.support.transport.on_ranks import first_outcomes, forced, on_ranks, sums_correctly
from tests.support.transport.programs import compile_quickly, edited_csrc, need
from vllm_ds4_overlay.base.errors import BadInputError, Ds4Error
from vllm_ds4_overlay.transport import (
    AllReduce,
    AllReduceError,
    AllReduceSettings,
    communicator,
    compiler,
    startup,
)
from vllm_ds4_overlay.transport.all_reduce import StockAllReduce
from vllm_ds4_overlay.transport.routes import Route
from vllm_ds4_overlay.transport.segment import Segment

pytestmark = need("g++")


def use_sources(folder):
    compiler.bundled = lambda _: folder


def no_compiler(folder):
    os.environ.update(XDG_CACHE_HOME=str(folder), CXX="no-such-compiler")


def broken_compiler(folder):
    os.environ.update(XDG_CACHE_HOME=str(folder), CXX="g++ --no-such-option")


def no_shared_memory(folder):
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


def other_host(folder):
    startup.host_identity = lambda: ("elsewhere", 1)


def other_version(folder):
    use_sources(edited_csrc(folder, ("wire.h", "#pragma once", "#pragma once\n")))


def other_settings(folder):
    os.environ["DS4_ALLREDUCE_SINGLE_CHANNEL"] = "1"


def read_only_cache(folder):
    compile_quickly(folder)
    (folder / "file").touch()
    os.environ["XDG_CACHE_HOME"] = str(folder / "file")


def start_after(group, device, mishap, folder, victim=1):
    compiler.host_library(group.size)
    os.environ["DS4_ALLREDUCE_MAX_SIZE"] = "64KB"
    if group.rank == victim:
        mishap(folder)
    with AllReduce(group.process_group, device) as reducer:
        assert sums_correctly(reducer, group)
        assert reducer.is_degraded == ("-shot" not in reducer.describe())
        return reducer.describe()


@pytest.mark.parametrize(
    ("mishap", "reason"),
    [
        (no_compiler, "on rank 1, no C++ compiler was found: install g++"),
        (broken_compiler, "on rank 1, g++ failed: "),
        (no_shared_memory, "no host: on rank 1, cannot reserve 213.88 KiB of shared memory"),
        (other_host, "rank 1 has a different host or container from rank 0"),
        (other_version, "rank 1 has a different version"),
        (other_settings, "rank 1 has a different DS4_ALLREDUCE_SINGLE_CHANNEL"),
    ],
)
def test_all_ranks_fall_back_together_and_say_why(tmp_path, mishap, reason):
    (line,) = set(on_ranks(start_after, mishap=mishap, folder=tmp_path))
    assert line.startswith(f"all-reduce on 3 ranks: gloo for every size ({reason}")


def a_python_without_memfd(folder):
    for name in ("memfd_create", "pidfd_open", "copy_file_range"):
        vars(os).pop(name, None)


def test_the_kernel_runs_on_a_python_that_lacks_the_newer_system_calls(tmp_path):
    (line,) = set(on_ranks(start_after, 2, mishap=a_python_without_memfd, folder=tmp_path))
    assert "-shot to 64 KiB" in line


def a_bug_in(target):
    def plant(folder):
        owner, name = target.rsplit(".", 1)
        setattr(resolve_name(f"vllm_ds4_overlay.transport.{owner}"), name, None)

    return plant


def start_with_a_bug(group, device, target, folder):
    os.environ["DS4_ALLREDUCE_RETUNE"] = "1"
    return start_after(group, device, a_bug_in(target), folder)


@pytest.mark.parametrize(
    "target",
    [
        "segment:Segment.create",
        "cpu_backend:CpuBackend.private_memory",
        "selftest.batch:CheckBatch._load",
        "cpu_backend:CpuBackend.seconds",
    ],
)
def test_a_bug_of_ours_on_one_rank_stops_all_and_is_no_fallback(tmp_path, target):
    outcomes = first_outcomes(2, start_with_a_bug, 2, target=target, folder=tmp_path)
    assert all("'NoneType' object is not callable" in str(outcomes[rank]) for rank in (0, 1))
    assert "failed on rank 1 with TypeError" in str(outcomes[0])


def test_a_mistake_in_our_source_is_a_bug_and_an_unknown_chip_is_not(tmp_path, monkeypatch):
    with pytest.raises(Ds4Error, match="NVRTC failed for sm_11"):
        compiler.run_nvrtc(2, 11)
    broken = edited_csrc(tmp_path, ("wire.h", "#pragma once", "#pragma once\nmistake"))
    monkeypatch.setattr(compiler, "bundled", lambda _: broken)
    for build in (lambda: compiler.host_library(2), lambda: compiler.run_nvrtc(2, 90)):
        with pytest.raises(RuntimeError, match=r"failed.*wire\.h") as caught:
            build()
        assert not isinstance(caught.value, Ds4Error)


def count_calls(group, device):
    with forced(group) as reducer:
        before = reducer.calls()
        for numel in (8, 1000, 1000, 100_000):
            assert sums_correctly(reducer, group, numel)
        return {name: count - before[name] for name, count in reducer.calls().items()}


def test_the_kernel_counts_its_own_calls():
    assert on_ranks(count_calls, 2) == [{"kernel": 3, "fallback": 1}] * 2


def test_an_unwritable_cache_does_not_stop_the_kernel(tmp_path):
    (line,) = set(on_ranks(start_after, 2, mishap=read_only_cache, folder=tmp_path, victim=0))
    assert "-shot to 64 KiB" in line


def count_compilations(group, device, folder):
    compile_quickly(folder)
    forced(group, max_size=16).close()


def test_one_rank_compiles_for_all(tmp_path):
    on_ranks(count_compilations, folder=tmp_path)
    assert (tmp_path / "compilations").read_text() == "\n"


def alone(group, device):
    with AllReduce(group.process_group, device) as reducer:
        return sums_correctly(reducer, group), reducer.describe()


def test_a_single_rank_needs_no_kernel():
    line = "all-reduce on 1 ranks: gloo for every size (the kernel serves 2 to 16 ranks)"
    assert on_ranks(alone, 1) == [(True, line)]


def bad_variable(folder):
    os.environ["DS4_ALLREDUCE_TIMEOUT"] = "soon"


def test_a_bad_variable_on_one_rank_stops_all(tmp_path):
    for error in first_outcomes(3, start_after, mishap=bad_variable, folder=tmp_path).values():
        assert isinstance(error, BadInputError)
        assert (
            str(error)
            == "on rank 1, DS4_ALLREDUCE_TIMEOUT cannot be 'soon': write a number of seconds"
        )


def die_in_the_self_test(folder):
    startup.self_test = lambda *_: os._exit(1)


def test_a_rank_that_dies_during_start_up_fails_the_others(tmp_path):
    outcomes = first_outcomes(3, start_after, mishap=die_in_the_self_test, folder=tmp_path)
    assert all(isinstance(error, Ds4Error) for error in outcomes.values())
    assert all("lost a peer while setting up" in str(outcomes[rank]) for rank in (0, 2))


def with_a_fallback_that_sums_zeros(group, device, sizes):
    stock = StockAllReduce(group.process_group, device)

    def fallback(tensor):
        return stock(tensor) * (tensor.nbytes not in sizes)

    with pytest.raises(AllReduceError, match="stock all-reduce does not work: gloo gave a wrong"):
        forced(group, fallback=fallback)
    return True


@pytest.mark.parametrize("sizes", [range(4097), range(65537, 2**30)], ids=["small", "large"])
def test_a_stock_all_reduce_that_gives_wrong_sums_stops_the_start(sizes):
    assert on_ranks(with_a_fallback_that_sums_zeros, 2, sizes=sizes) == [True, True]


def start_slowly(group, device, zero_late):
    """Rank 1 is slow at each step. With the bug, it zeroes its block once a peer has written."""
    if group.rank == 1:
        create, attach = Segment.create, Segment.attach
        Segment.create = lambda size: (time.sleep(0.1), create(size), time.sleep(0.1))[1]
        Segment.attach = lambda handle: (time.sleep(0.1), attach(handle))[1]
    comm = communicator.Communicator(group, startup.CpuBackend(), 256, 1)
    comm.health.set_timeout(1 if zero_late else 100)
    comm.open("push")
    if group.rank == 1:
        doorbells = comm._views["push"][0].doorbells
        while not all(ctypes.c_uint32.from_address(doorbells[r]).value for r in (0, 2)):
            time.sleep(0.01)
        if zero_late:
            ctypes.memset(doorbells[1], 0, 4096)
    one_shot = Route("push", two_shot=False)
    out = comm.reduce(one_shot, torch.ones(8, dtype=torch.float16), torch.empty(8).half())
    group.gather(None)
    comm.health.check()
    return out.tolist()


def test_a_late_rank_loses_nothing_that_fast_ones_have_sent():
    assert on_ranks(start_slowly, zero_late=False) == [[3.0] * 8] * 3


def test_zeroing_after_publishing_would_lose_it_and_the_deadline_would_say_so():
    error = first_outcomes(3, start_slowly, zero_late=True)[1]
    assert isinstance(error, AllReduceError) and "sent nothing to rank 1" in str(error)


def break_a_link(group, reads_as=None, sources=None):
    """In the push placement only, rank 2 gets rank 1's data wrong."""
    if sources:
        use_sources(sources)
        compile_quickly(sources.parent)
    open_placement = communicator.Communicator.open
    void = ctypes.create_string_buffer(bytes([reads_as or 0]) * 2**17)

    def open_badly(self, placement):
        open_placement(self, placement)
        if reads_as is not None and group.rank == 2:
            for view in self._views["push"] if placement == "push" else []:
                view.receive_from[1] = (ctypes.addressof(void) + 15) // 16 * 16

    def self_test(comm, placement):  # Only the broken placement gets a short deadline.
        comm.health.set_timeout(2 if placement == "push" and not sources else 100)
        real_self_test(comm, placement)

    real_self_test, startup.self_test, communicator.Communicator.open = (
        startup.self_test,
        self_test,
        open_badly,
    )


def over_a_bad_link(group, device, **fault):
    break_a_link(group, **fault)
    settings = replace(AllReduceSettings(max_size=16384), placements=("push", "host"))
    comm = startup.connect(group, device, settings, 1)
    return comm.placements, comm.notes()[0]


@pytest.mark.parametrize("reads_as", [0x00, 0xFF])
def test_a_link_that_delivers_zeros_or_ones_is_named_and_the_next_placement_serves(reads_as):
    for placements, note in on_ranks(over_a_bad_link, reads_as=reads_as):
        assert placements == ["host"]
        assert note.startswith("push failed its self-test")
        assert "rank 1 sent nothing to rank 2" in note


def reduce_beside_a_bad_link(group, device):
    break_a_link(group, reads_as=0)
    settings = AllReduceSettings(max_size=16384, placements=("push", "pull"))
    with AllReduce(group.process_group, device, settings=settings) as reducer:
        assert sums_correctly(reducer, group)
        return reducer.p2p_fault, reducer.describe(), os.environ.get("NCCL_P2P_DISABLE")


def test_one_bad_peer_placement_turns_p2p_off_for_the_other_and_for_nccl():
    for fault, line, disabled in on_ranks(reduce_beside_a_bad_link):
        assert "rank 1 sent nothing to rank 2" in fault
        assert "gloo for every size" in line
        assert disabled == "1"


def test_a_link_that_flips_the_lowest_bit_now_and_then_is_named(tmp_path):
    one_link = "!channel_.at_sender && channel_.rank == 1 && peer == 2"
    flip = f"if ({one_link} && at.packs % 97 == 5) pack.word[3] ^= 1;"
    send = "if (healthy_) placement_.outgoing"
    sources = edited_csrc(tmp_path, ("mailboxes.h", send, flip + send))
    for placements, note in on_ranks(over_a_bad_link, sources=sources):
        assert placements == ["host"]
        assert "gave a wrong sum" in note and "came from rank 1" in note


def fail_beside_a_stuck_thread(group, device):
    if group.rank == 1:
        raise Ds4Error("the cause")
    time.sleep(10**6)


def test_a_ranks_error_is_reported_though_another_rank_never_returns():
    with pytest.raises(Ds4Error, match="the cause"):
        on_ranks(fail_beside_a_stuck_thread, 2, "cpu-threads")

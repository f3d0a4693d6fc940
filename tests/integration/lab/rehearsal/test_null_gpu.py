"""The null GPU itself, through NVIDIA's own bindings in a child process."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from vllm_ds4_overlay.base.units import GIB, KIB
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.hardware.cards import CARDS, CONTEXT_BYTES
from vllm_ds4_overlay.lab.rehearsal.journal import Journal
from vllm_ds4_overlay.lab.rehearsal.null_gpu import null_gpu_environment
from vllm_ds4_overlay.lab.rehearsal.report import RehearsalReport

OPENING = """
import ctypes, json
from ctypes import byref, c_void_p
from cuda.bindings import driver as cu
library = ctypes.CDLL(None)
def show(*values): print(json.dumps(values, default=int))
def launch(kernel, grid=(1, 1, 1), block=(1, 1, 1), shared=0, stream=0):
    return cu.cuLaunchKernel(kernel, *grid, *block, shared, stream, 0, 0)[0]
def kernel(name): return cu.cuModuleGetFunction(cu.cuModuleLoadData(b"x")[1], name)[1]
cu.cuInit(0)
"""


@pytest.fixture
def journal(tmp_path):
    journal = Journal(tmp_path / "journal")
    journal.add("phase", text="testing")
    return journal


@pytest.fixture
def on_null_gpu(journal):
    def on_null_gpu(code, card="rtxpro6000", before=()):
        env = (
            os.environ
            | null_gpu_environment(CARDS[card], 2)
            | {Variable.NULL_GPU_JOURNAL: str(journal.path)}
        )
        command = [*before, sys.executable, "-c", OPENING + textwrap.dedent(code)]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    return on_null_gpu


def test_memory_is_counted_against_the_card_and_takes_no_ram(on_null_gpu):
    empty, full, freed, resident = on_null_gpu(
        """
        show(cu.cuMemGetInfo()[1])
        _, block = cu.cuMemAlloc(90 << 30)
        cu.cuMemsetD8(block, 1, 90 << 30)
        show(cu.cuMemGetInfo()[1], cu.cuMemAlloc(10 << 30)[0])
        cu.cuMemFree(block)
        show(cu.cuMemGetInfo()[1])
        show(int(open("/proc/self/statm").read().split()[1]) * 4096)
        """
    )
    assert empty == freed == [CARDS["rtxpro6000"].memory_bytes - CONTEXT_BYTES]
    assert full == [empty[0] - 90 * GIB, 2]  # out of memory
    assert resident[0] < GIB


def test_a_small_copy_to_the_card_can_be_read_back(on_null_gpu):
    """`AllReduce.calls` reads the kernel's counters in this way."""
    code = """
        block, back = cu.cuMemAlloc(4)[1], bytearray(4)
        cu.cuMemcpyHtoD(block, b"abcd", 4)
        show(cu.cuMemcpyDtoH(back, block, 4)[0], back.decode())
    """
    assert on_null_gpu(code) == [[0, "abcd"]]


def test_what_vllm_keeps_in_host_memory_takes_no_ram(on_null_gpu):
    [(grown, is_pinned)] = on_null_gpu(
        """
        import os, psutil, torch
        os.environ["VLLM_LOGGING_LEVEL"] = "ERROR"
        from vllm_ds4_overlay.lab.rehearsal import register
        register()
        from vllm.model_executor.model_loader import dummy_loader
        from vllm.v1.kv_offload.cpu.shared_offload_region import SharedOffloadRegion
        before = psutil.Process().memory_info().rss
        weight = torch.empty(1 << 27, pin_memory=True)
        dummy_loader.initialize_single_dummy_weight(weight)
        cache = SharedOffloadRegion(str(os.getpid()), 1, None, 1 << 27, 1 << 27, private=True)
        cache.prefault(0, 1 << 27)
        show(psutil.Process().memory_info().rss - before, weight.is_pinned())
        """
    )
    assert grown < 1 << 26 and is_pinned


@pytest.mark.parametrize(("card", "limit"), [("rtxpro6000", 99 * KIB), ("h100", 227 * KIB)])
def test_a_launch_must_be_within_the_chips_limits(on_null_gpu, journal, card, limit):
    accepted, refused = on_null_gpu(
        f"""
        k, dynamic = kernel(b"mine"), cu.CUfunction_attribute(8)
        before = launch(k, shared=49 << 10)
        show(cu.cuFuncSetAttribute(k, dynamic, {limit})[0], launch(k, shared={limit}))
        show(before, cu.cuFuncSetAttribute(k, dynamic, {limit} + 1)[0], launch(k, grid=(0, 1, 1)),
             launch(k, grid=(1, 65536, 1)), launch(k, block=(32, 33, 1)))
        """,
        card,
    )
    assert (accepted, refused) == ([0, 0], [1] * 5)
    report = RehearsalReport.of(journal, "", None, None)  # as if a library had swallowed the errors
    assert not report.starts
    assert report.cause == "mine asks for 50176 bytes of shared memory, and may have 49152"


def test_a_graph_counts_at_each_replay_and_keeps_the_rules_of_capture(on_null_gpu, journal):
    (joined, *work), (waited, unjoined) = on_null_gpu(
        """
        main, side = (int(cu.cuStreamCreate(1)[1]) for _ in range(2))
        ours, graph, work = kernel(b"ds4_all_reduce_bf16"), c_void_p(), (ctypes.c_int64 * 5)()
        def after(later, earlier):
            _, event = cu.cuEventCreate(0)
            cu.cuEventRecord(event, earlier), cu.cuStreamWaitEvent(later, event, 0)
        def begin():
            library.cudaStreamBeginCapture(c_void_p(main), 0)
            after(side, main), launch(ours, stream=side), launch(kernel(b"other"), stream=main)
        begin(), after(main, side)
        joined = library.cudaStreamEndCapture(c_void_p(main), byref(graph))
        for _ in range(3): library.cudaGraphLaunch(graph, c_void_p(main))
        library.ds4_null_gpu_work(work)
        show(joined, *work)
        begin()
        show(cu.cuStreamSynchronize(side)[0], library.cudaStreamEndCapture(c_void_p(main), None))
        """
    )
    assert (joined, work) == (0, [6, 3, 0, 3, 0])
    assert (waited, unjoined) == (900, 904)


def test_an_unknown_call_is_listed_and_fails_if_it_returns_data(on_null_gpu, journal):
    assert on_null_gpu("show(cu.cuCtxResetPersistingL2Cache()[0])") == [[0]]
    report = RehearsalReport.of(journal, "", None, None)
    assert report.starts and report.unknown_calls[0].startswith("cuCtxResetPersistingL2Cache (")

    code = "show(cu.cuMemAllocPitch(8, 8, 4)[0], library.nvmlDeviceGetPowerUsage())"
    assert on_null_gpu(code) == [[801, 3]]
    report = RehearsalReport.of(journal, "", None, None)
    assert not report.starts
    assert "cuMemAllocPitch_v2" in report.cause and "nvmlDeviceGetPowerUsage" in report.cause

    on_null_gpu("cu.cuDeviceGetAttribute(cu.CUdevice_attribute(32), 0)")
    assert "device attribute 32" in RehearsalReport.of(journal, "", None, None).cause


def test_a_spark_runs_the_kernels_that_wheels_build_for_its_family(on_null_gpu):
    code = "import torch; show(len(torch.ones(64, dtype=torch.int32, device=0).cumsum(0)))"
    assert on_null_gpu(code, "spark") == [[64]]


def test_a_real_gpus_device_files_cannot_be_opened(on_null_gpu):
    code = """
        try: open("/dev/nvidiactl")
        except OSError as error: show(type(error).__name__)
    """
    assert on_null_gpu(code) == [["PermissionError"]]


@pytest.mark.skipif(os.geteuid() != 0, reason="a network namespace needs root")
def test_only_loopback_can_be_reached(on_null_gpu):
    """In a network namespace of its own, where the other address is this test's too."""
    set_up = 'ip link set lo up && ip address add 192.0.2.1/32 dev lo && exec "$@"'
    code = """
        import socket
        for address in ("127.0.0.1", "192.0.2.1"):
            with socket.create_server((address, 0)) as server, socket.socket() as client:
                show(client.connect_ex(server.getsockname()))
    """
    assert on_null_gpu(code, before=("unshare", "--net", "sh", "-c", set_up, "sh")) == [[0], [101]]


def test_no_variable_switches_the_waivers_on():
    env = null_gpu_environment(CARDS["rtxpro6000"], 1)
    del env["LD_PRELOAD"]
    code = """
import sys
from vllm_ds4_overlay.lab.rehearsal import register
register()
sys.exit("vllm_ds4_overlay.lab.rehearsal.inside" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code], env=os.environ | env).returncode == 0


def test_made_up_timings_stay_out_of_the_caches_that_a_server_reads():
    names = ["TRITON_CACHE_DIR", "VLLM_CACHE_ROOT", "FLASHINFER_WORKSPACE_BASE", "HOME"]
    names += ["VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR", "XDG_CACHE_HOME", "TRITON_HOME"]
    env = null_gpu_environment(CARDS["h100"], 1, dict.fromkeys(names, "/real"))
    assert all("/vllm-ds4/rehearsal/" in env[name] for name in names)

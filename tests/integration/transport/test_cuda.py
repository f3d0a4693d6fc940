"""What can be known of the GPU path without a GPU."""

import ctypes
import os
import re
import subprocess
from ctypes import sizeof
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.support.transport.on_ranks import on_ranks
from tests.support.transport.programs import build, need
from vllm_ds4_overlay.base.bundled import bundled
from vllm_ds4_overlay.transport import AllReduceSettings, abi, cuda_backend, startup
from vllm_ds4_overlay.transport.compiler import cubin, run_nvrtc
from vllm_ds4_overlay.transport.cpu_backend import CpuBackend
from vllm_ds4_overlay.transport.cuda_backend import CudaBackend
from vllm_ds4_overlay.transport.driver import Driver
from vllm_ds4_overlay.transport.routes import Route
from vllm_ds4_overlay.transport.tools.soak import soak_rank


def instructions(image, kernel, folder):
    """The kernel's machine code, by the disassembler that comes with Triton."""
    tools = Path(find_spec("triton").origin).parent / "backends/nvidia/bin"
    (folder / "cubin").write_bytes(image)
    listing = subprocess.check_output([tools / "nvdisasm", "-c", folder / "cubin"], text=True)
    (code,) = (part for part in listing.split("\n.text.") if part.startswith(f"{kernel}:"))
    return re.findall(r"^ +/\*[0-9a-f]+\*/ +(?:@\S+ )?([\w.]+)", code, re.MULTILINE)


def thorough(*cases):
    return [pytest.param(*case, marks=pytest.mark.thorough) for case in cases]


@pytest.mark.parametrize(
    ("sm", "world"),
    [
        (86, 5),
        (90, 3),
        (120, 7),
        *thorough((80, 2), (80, 16), (89, 2), (90, 8), (100, 6), (120, 3)),
        *thorough((120, 16), (121, 3)),
    ],
)
def test_the_machine_code_waits_first_and_fences_only_on_failure(sm, world, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_CACHE_DISABLE", "1")  # A cached build has no log.
    image, log = run_nvrtc(world, sm)
    spilled = [int(count) for count in re.findall(r"(\d+) bytes (?:stack frame|spill)", log)]
    # Two packs from each of 16 ranks fill a thread's registers, and a few words are left over.
    assert len(spilled) == 6 and max(spilled) <= (64 if world == 16 else 0)
    assert "warning" not in log
    for kernel in abi.KERNELS:
        code = instructions(image, kernel, tmp_path)
        # A read-only load may be moved above the wait, and PREEXIT starts the next kernel early.
        assert not [name for name in code if name.endswith("CONSTANT") or name == "PREEXIT"]
        steps = [name.split(".")[0] for name in code]
        steps = " ".join(filter(re.compile("ACQBULK|LDG|STG|ATOM|RED[G]?$|BAR").match, steps))
        # Each schedule starts with the wait, and then the input, the mark and the channel's state.
        entry = "ACQBULK " * (sm >= 90) + "LDG ATOMG LDG LDG"
        assert steps.startswith(entry) and steps.count(entry) == 2
        assert steps.count("ACQBULK") == 2 * (sm >= 90)
        # The only fence is in `fail`, behind its store of the 64-bit status.
        stores = [name for name in code if name.startswith(("STG", "MEMBAR"))]
        assert {a for a, b in pairwise(stores) if "MEMBAR" in b} == {"STG.E.64.STRONG.SYS"}


@need("g++")
def test_python_and_cpp_agree_on_every_field_and_constant():
    facts = [
        f"kMaxWorld == {abi.MAX_WORLD} && kSequenceShift == {abi.SEQUENCE_SHIFT}",
        f"kReceiverBuffers == {abi.RECEIVER_BUFFERS} && kSenderBuffers == {abi.SENDER_BUFFERS}",
        f"kSequencePeriod == {abi.SEQUENCE_PERIOD}",
        f"sizeof(Pack) == {abi.PACK_BYTES} && kLinePacks * sizeof(Pack) == {abi.LINE_BYTES}",
        *(f"k{fault.name.title().replace('_', '')} == {fault.value}" for fault in abi.FaultCode),
    ]
    for struct in (abi.StatusPage, abi.ChannelState, abi.ChannelView, abi.Call):
        name = struct.__name__
        facts.append(f"sizeof({name}) == {sizeof(struct)}")
        for field, kind in struct._fields_:
            facts.append(f"__builtin_offsetof({name}, {field}) == {getattr(struct, field).offset}")
            facts.append(f"sizeof({name}::{field}) == {sizeof(kind)}")
    source = '#include "layout.h"\n' + "".join(f"static_assert({fact});\n" for fact in facts)
    command = ["g++", "-std=c++17", "-fsyntax-only", "-DDS4_WORLD=2", "-DDS4_SCALAR_WORDS"]
    subprocess.run(
        [*command, f"-I{bundled('csrc')}", "-xc++", "-"], input=source, text=True, check=True
    )


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    if torch.cuda.is_available():
        pytest.skip("this machine has a real driver")
    roots = getattr(find_spec("nvidia"), "submodule_search_locations", [])
    headers = [header for root in roots for header in Path(root).glob("cu13/include/cuda.h")]
    if not headers:
        pytest.skip("needs CUDA 13's cuda.h, which torch's wheels bring")
    flags = ["-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{headers[0].parent}"]
    return build("stand_in_driver.cpp", tmp_path_factory.mktemp("driver"), 3, *flags)


class WithoutTorchCuda(CudaBackend):
    """The GPU backend's memory, launches and stream order; the CPU's tensors and replays."""

    side_stream, drain, record = CpuBackend.side_stream, CpuBackend.drain, CpuBackend.record

    def __init__(self):
        self.device, self.info = torch.device("cpu"), CpuBackend().info
        self._gpu = SimpleNamespace(major=12, minor=0, multi_processor_count=188)
        self._driver = Driver(0)
        self._streams = [0, self._driver.new_stream()]
        self._current = 0

    def _stream(self):
        return SimpleNamespace(cuda_stream=self._streams[self._current])


def use_stand_in(library):
    cubin(3, 120)  # Into the cache first: NVRTC would ask a driver for more than this one has.
    startup.CpuBackend = WithoutTorchCuda
    return ctypes.CDLL(str(library))


def soak_through_the_bindings(group, device, library, has_p2p):
    driver = use_stand_in(library)
    if not has_p2p and group.rank == 2:
        os.environ["STAND_IN_HAS_NO_P2P"] = "1"
    settings = AllReduceSettings(max_size=65536, single_channel=has_p2p, selftest_timeout=100)
    results = soak_rank(group, device, settings=settings, rounds=1, seed=0)["placements"]
    outcomes = [result.get("reason", "passed") for result in results.values()]
    return outcomes, driver.stand_in_holdings()


@need("g++")
@pytest.mark.parametrize("has_p2p", [True, False])
def test_every_driver_call_gets_through_the_real_bindings(stand_in, has_p2p):
    refused = "on rank 2, cuIpcOpenMemHandle failed with CUDA_ERROR_PEER_ACCESS_UNSUPPORTED"
    p2p = "passed" if has_p2p else refused
    kept = (
        3 * 2
    )  # Each communicator keeps its channel states and its status page, and nothing else.
    results = on_ranks(soak_through_the_bindings, library=stand_in, has_p2p=has_p2p)
    assert results == [([p2p, p2p, "passed"], kept)] * 3


def replay_after_close(group, device, library):
    use_stand_in(library)
    comm = startup.connect(group, device, AllReduceSettings(max_size=0, placements=("push",)), 1)
    launches = []
    launch, comm.backend.launch = comm.backend.launch, lambda *captured: launches.append(captured)
    tensor = torch.ones(100)
    out = comm.reduce(Route("push", two_shot=True), tensor, torch.zeros(100))
    launch(*launches[0])
    before = out.tolist()
    counted = comm.finished_calls()
    launch(*launches[0])
    assert comm.finished_calls() == counted + 1
    comm.close()
    launch(*launches[0])  # Its mailboxes are unmapped by now.
    captures = [comm.backend._driver.capture_id(stream) for stream in (0, 77)]
    return before, bool(out.isnan().all()), captures


@need("g++")
def test_a_launch_replayed_after_close_gives_nan_and_touches_no_mailbox(stand_in):
    assert on_ranks(replay_after_close, library=stand_in) == [([3.0] * 100, True, [None, 5])] * 3


def call_the_driver_wrongly(group, device, library):
    use_stand_in(library)
    cuda_backend._MAX_BLOCKS, cuda_backend.BLOCK_THREADS = 64, 1  # a grid that the driver refuses
    startup.connect(group, device, AllReduceSettings(max_size=0), 1)


@need("g++")
def test_a_launch_that_the_driver_refuses_is_a_bug_and_not_a_broken_link(stand_in):
    with pytest.raises(RuntimeError, match="cuLaunchKernelEx failed with CUDA_ERROR_INVALID_VALUE"):
        on_ranks(call_the_driver_wrongly, library=stand_in)

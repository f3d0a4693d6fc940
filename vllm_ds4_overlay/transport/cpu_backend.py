"""CPU ranks. A call returns when it is complete, so streams and graphs are only book-keeping."""

import ctypes
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from vllm_ds4_overlay.transport.abi import Call, Link
from vllm_ds4_overlay.transport.backend import Hardware, Region
from vllm_ds4_overlay.transport.compiler import cpu_name, host_library
from vllm_ds4_overlay.transport.routes import Placement
from vllm_ds4_overlay.transport.segment import Segment, SegmentHandle


class CpuBackend:
    def __init__(self) -> None:
        self.device = torch.device("cpu")
        cores = os.sched_getaffinity(0)
        self._num_cores = len(cores)
        name = f"{cpu_name()} with {len(cores)} cores"
        self.hardware = Hardware(name, f"cores {sorted(cores)}", f"torch {torch.__version__}")
        self._current = 0
        self._private: list[ctypes.Array[ctypes.c_uint64]] = []

    def load(self, world: int, sharing: int) -> None:
        self._kernel = host_library(world).ds4_all_reduce
        self._kernel.argtypes = (ctypes.POINTER(Link), ctypes.POINTER(Call))
        self._kernel.restype = None
        self._has_own_core = sharing <= self._num_cores

    def eager_polls(self, placement: Placement) -> int:
        # A rank that spins on a shared core keeps the peer it waits for from running.
        return 1000 if self._has_own_core else 20

    def private_memory(self, num_bytes: int) -> int:
        self._private.append((ctypes.c_uint64 * (num_bytes // 8))())
        return ctypes.addressof(self._private[-1])

    def write(self, address: int, content: bytes) -> None:
        ctypes.memmove(address, content, len(content))

    def map_host(self, segment: Segment) -> Region:
        return Region(segment.address, segment.close)

    def export(self, num_bytes: int) -> tuple[Region, SegmentHandle]:
        segment = Segment.create(num_bytes)
        return self.map_host(segment), segment.handle

    def attach(self, handle: SegmentHandle) -> Region:
        return self.map_host(Segment.attach(handle))

    def launch(self, link: Link, call: Call) -> None:
        self._kernel(link, call)

    def current_stream(self) -> tuple[int, int | None]:
        return self._current, None

    def wait_for(self, stream: int) -> None:
        pass

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        before, self._current = self._current, 1
        try:
            yield
        finally:
            self._current = before

    def drain(self, timeout: float) -> bool:
        return True

    def drain_all(self, timeout: float) -> bool:
        return True

    def record(self, work: Callable[[], object]) -> Callable[[], object]:
        return work

    def seconds(self, work: Callable[[], object], timeout: float) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

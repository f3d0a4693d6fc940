"""The backend of CPU ranks. A call returns when it is complete, so streams are only imitated."""

import ctypes
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch

from vllm_ds4_overlay.transport.abi import Call, ChannelView
from vllm_ds4_overlay.transport.backend import DeviceInfo, Region
from vllm_ds4_overlay.transport.compiler import cpu_fact, host_library
from vllm_ds4_overlay.transport.routes import Placement
from vllm_ds4_overlay.transport.segment import Segment, SegmentHandle


class CpuBackend:
    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self._cores = cores = os.sched_getaffinity(0)
        name = f"{cpu_fact('model name') or os.uname().machine} with {len(cores)} cores"
        self.info = DeviceInfo(name, f"cores {sorted(cores)}", f"torch {torch.__version__}")
        self._current = 0
        self._private: dict[int, np.ndarray] = {}

    def load(self, world: int, sharing: int) -> None:
        self._kernel = host_library(world).ds4_all_reduce
        self._kernel.argtypes = (ctypes.POINTER(ChannelView), ctypes.POINTER(Call))
        self._kernel.restype = None
        self._has_own_core = sharing <= len(self._cores)

    def spin_polls(self, placement: Placement) -> int:
        # A rank that spins on a shared core keeps the peer it waits for from running.
        return 1000 if self._has_own_core else 20

    def private_memory(self, num_bytes: int) -> Region:
        memory = np.zeros(num_bytes, np.uint8)
        self._private[memory.ctypes.data] = memory
        return Region(memory.ctypes.data, partial(self._private.__delitem__, memory.ctypes.data))

    def write(self, address: int, content: bytes) -> None:
        ctypes.memmove(address, content, len(content))

    def read(self, address: int, num_bytes: int) -> bytes:
        return ctypes.string_at(address, num_bytes)

    def map_host(self, segment: Segment) -> Region:
        return Region(segment.address, segment.close)

    def export(self, num_bytes: int) -> tuple[Region, SegmentHandle]:
        segment = Segment.create(num_bytes)
        return self.map_host(segment), segment.handle

    def attach(self, handle: SegmentHandle) -> Region:
        return self.map_host(Segment.attach(handle))

    def launch(self, view: ChannelView, call: Call) -> None:
        self._kernel(view, call)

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

    drain_all = drain

    def record(self, work: Callable[[], object]) -> Callable[[], object]:
        return work

    def seconds(self, work: Callable[[], object], timeout: float) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

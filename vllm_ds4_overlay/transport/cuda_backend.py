"""The backend of GPU ranks: torch's streams and graphs around the driver's memory and launches."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import torch

from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.base.units import ceil_div
from vllm_ds4_overlay.transport.abi import BLOCK_THREADS, MAX_WORLD, PACK_BYTES, Call, ChannelView
from vllm_ds4_overlay.transport.backend import DeviceInfo, Region
from vllm_ds4_overlay.transport.compiler import cubin
from vllm_ds4_overlay.transport.driver import Driver, IpcHandle
from vllm_ds4_overlay.transport.routes import Placement
from vllm_ds4_overlay.transport.segment import Segment

_MAX_BLOCKS = 32
_FIRST_DEPENDENT_LAUNCH_SM = 90  # Only from here on does csrc/machine_cuda.h compile the wait.
_CONCURRENT_CALLS = 2  # One on each channel.
_ONE_CAPTURE_AT_A_TIME = threading.Lock()  # torch's rule, and ranks may be threads.


def new_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.ExternalStream(Driver(device.index).new_stream(), device)


@cache
def _side_stream(device: torch.device, thread: int) -> torch.cuda.Stream:
    """Makes one stream for each rank and keeps it: ranks on one GPU share 32 hardware queues."""
    return new_stream(device)


class CudaBackend:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._gpu = torch.cuda.get_device_properties(device)
        self._driver = Driver(device.index)
        self._side = _side_stream(device, threading.get_ident())
        software = (
            f"torch {torch.__version__}, driver API {self._driver.version}, "
            f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"
        )
        self.info = DeviceInfo(self._gpu.name, str(self._gpu.uuid), software)

    def load(self, world: int, sharing: int) -> None:
        sm = 10 * self._gpu.major + self._gpu.minor
        self._driver.load(cubin(world, sm), dependent_launch=sm >= _FIRST_DEPENDENT_LAUNCH_SM)
        # Blocks wait for each other, so all must be resident at once.
        rooms = (self._gpu.multi_processor_count * n for n in self._driver.blocks_per_sm())
        grids = sharing * _CONCURRENT_CALLS
        self._max_blocks = [max(1, min(_MAX_BLOCKS, room // grids)) for room in rooms]

    def spin_polls(self, placement: Placement) -> int:
        return 256 if placement == "push" else 4  # Only push polls without crossing PCIe.

    def private_memory(self, num_bytes: int) -> Region:
        address = self._driver.allocate_zeroed(num_bytes)
        return Region(address, partial(self._driver.free, address))

    def write(self, address: int, content: bytes) -> None:
        self._driver.write(address, content)

    def read(self, address: int, num_bytes: int) -> bytes:
        return self._driver.read(address, num_bytes)

    def map_host(self, segment: Segment) -> Region:
        def release() -> None:
            self._driver.unpin(segment.address)
            segment.close()

        try:
            return Region(self._driver.pin(segment.address, segment.num_bytes), release)
        except Ds4Error:
            segment.close()
            raise

    def export(self, num_bytes: int) -> tuple[Region, IpcHandle]:
        handle = self._driver.export_zeroed(num_bytes)
        return Region(handle.address, partial(self._driver.free, handle.address)), handle

    def attach(self, handle: IpcHandle) -> Region:
        if handle.pid == os.getpid():  # A process cannot open its own handle, and need not.
            return Region(handle.address, lambda: None)
        address = self._driver.open(handle)
        return Region(address, partial(self._driver.close, address))

    def launch(self, view: ChannelView, call: Call) -> None:
        threads = ceil_div(call.num_bytes, PACK_BYTES) + MAX_WORLD  # A pack or a header each.
        blocks = min(self._max_blocks[view.at_sender], ceil_div(threads, BLOCK_THREADS))
        self._driver.launch(view, call, blocks, self._stream().cuda_stream)

    def current_stream(self) -> tuple[int, int | None]:
        stream = self._stream().cuda_stream
        return stream, self._driver.capture_id(stream)

    def wait_for(self, stream: int) -> None:
        current, capture = self.current_stream()
        # An event cannot cross into a capture or out of one.
        if self._driver.capture_id(stream) == capture:
            self._driver.order(stream, current)

    def side_stream(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self._side)

    def drain(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while not (self._stream().query() and self._side.query()):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.0002)
        return True

    def drain_all(self, timeout: float) -> bool:
        # In a thread: the wait has no limit of its own, and NCCL may be waiting for a dead peer.
        drained = threading.Event()

        def wait() -> None:
            self._driver.synchronize()
            drained.set()

        waiter = threading.Thread(target=wait, daemon=True)
        waiter.start()
        waiter.join(timeout)
        return drained.is_set()

    def record(self, work: Callable[[], object]) -> Callable[[], object]:
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which waits for the whole device and so for other ranks' kernels.
        with _ONE_CAPTURE_AT_A_TIME, self.side_stream():
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        return graph.replay

    def seconds(self, work: Callable[[], object], timeout: float) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(self._stream())
        work()
        end.record(self._stream())
        if not self.drain(timeout):
            raise Ds4Error(f"the timed calls did not finish within {timeout:g} s")
        return start.elapsed_time(end) / 1000

    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self.device)

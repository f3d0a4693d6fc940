"""The interface that hides whether a rank is a CPU or a GPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch

from vllm_ds4_overlay.transport.abi import Call, ChannelView
from vllm_ds4_overlay.transport.routes import Placement
from vllm_ds4_overlay.transport.segment import Segment


class DeviceInfo(NamedTuple):
    name: str
    identity: str  # Ranks with the same identity share one GPU, or one set of cores.
    software: str


class Region(NamedTuple):
    address: int  # As the kernel sees it.
    release: Callable[[], None]


class DeviceBackend(Protocol):
    device: torch.device
    info: DeviceInfo

    def load(self, world: int, sharing: int) -> None:
        """Compiles and loads the kernel. `sharing` ranks, this one included, use this device."""

    def spin_polls(self, placement: Placement) -> int: ...

    def private_memory(self, num_bytes: int) -> Region:
        """Allocates zeroed device memory that no peer maps."""

    def write(self, address: int, content: bytes) -> None:
        """Copies to private memory. No kernel of this rank may be running."""

    def read(self, address: int, num_bytes: int) -> bytes:
        """Copies from private memory, without waiting for the kernels that are queued."""

    def map_host(self, segment: Segment) -> Region:
        """Makes a segment visible to the kernel. Releasing the region closes the segment."""

    def export(self, num_bytes: int) -> tuple[Region, Any]:
        """Allocates device memory and zeroes it. Only then does it make a handle for `attach`."""

    def attach(self, handle: Any) -> Region: ...

    def launch(self, view: ChannelView, call: Call) -> None:
        """Queues the kernel on the current stream."""

    def current_stream(self) -> tuple[int, int | None]:
        """Returns the stream, and the graph capture that it is part of."""

    def wait_for(self, stream: int) -> None:
        """Puts the current stream's next work after all that `stream` has been given."""

    def side_stream(self) -> AbstractContextManager[object]:
        """Makes a second stream current, with no ordering between the two."""

    def drain(self, timeout: float) -> bool:
        """Waits for the current stream and the side stream. False if they are still busy."""

    def drain_all(self, timeout: float) -> bool:
        """Waits likewise for every stream. No thread may be capturing a graph."""

    def record(self, work: Callable[[], object]) -> Callable[[], object]:
        """Captures `work` without running it. The result replays it on the current stream."""

    def seconds(self, work: Callable[[], object], timeout: float) -> float:
        """Times `work` on the device. It is a `Ds4Error` if that exceeds `timeout`."""

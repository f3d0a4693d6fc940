"""What differs between a CPU rank and a GPU rank. Everything above this runs on both."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from vllm_ds4_overlay.transport.abi import Call, Link
from vllm_ds4_overlay.transport.routes import Placement
from vllm_ds4_overlay.transport.segment import Segment


@dataclass(frozen=True)
class Hardware:
    name: str
    identity: str  # Ranks with the same identity share one GPU, or one set of cores.
    software: str


@dataclass(frozen=True)
class Region:
    address: int  # As the kernel sees it.
    release: Callable[[], None]


class Backend(Protocol):
    device: torch.device
    hardware: Hardware

    def load(self, world: int, sharing: int) -> None:
        """Compiles and loads the kernel. `sharing` ranks, this one included, use this hardware."""

    def eager_polls(self, placement: Placement) -> int: ...

    def private_memory(self, num_bytes: int) -> int:
        """Never freed, so that a graph replayed after `close` still finds its `failed` word."""

    def write(self, address: int, content: bytes) -> None:
        """To private memory, while no kernel of this rank runs."""

    def map_host(self, segment: Segment) -> Region:
        """Releasing the region closes the segment."""

    def export(self, num_bytes: int) -> tuple[Region, Any]:
        """The device's own memory and a handle for `attach`. It is zeroed before it has one."""

    def attach(self, handle: Any) -> Region: ...

    def launch(self, link: Link, call: Call) -> None:
        """On the current stream."""

    def current_stream(self) -> tuple[int, int | None]:
        """The stream, and the graph capture that it is part of."""

    def wait_for(self, stream: int) -> None:
        """Puts the current stream's next work after all that `stream` has been given."""

    def side_stream(self) -> AbstractContextManager[Any]:
        """Makes a second stream current, with no ordering between the two."""

    def drain(self, timeout: float) -> bool:
        """Waits for the current stream and the side stream. False if they are still busy."""

    def drain_all(self, timeout: float) -> bool:
        """The same for every stream. Not while any thread captures a graph."""

    def record(self, work: Callable[[], object]) -> Callable[[], object]:
        """Captures `work` without running it. The result replays it on the current stream."""

    def seconds(self, work: Callable[[], object], timeout: float) -> float:
        """How long `work` keeps the device busy. It is a `Ds4Error` if that exceeds `timeout`."""

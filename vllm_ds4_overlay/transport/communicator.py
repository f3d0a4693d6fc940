"""One rank's channels, in every open placement, and the calls made on them."""

from ctypes import sizeof

import torch

from vllm_ds4_overlay.base.units import KIB
from vllm_ds4_overlay.transport import abi
from vllm_ds4_overlay.transport.abi import LINE_BYTES, PACK_BYTES, Call, ChannelState, ChannelView
from vllm_ds4_overlay.transport.backend import DeviceBackend, Region
from vllm_ds4_overlay.transport.bootstrap import BootstrapGroup
from vllm_ds4_overlay.transport.health import HealthMonitor
from vllm_ds4_overlay.transport.layout import ChannelLayout
from vllm_ds4_overlay.transport.peer_buffers import PeerBuffers
from vllm_ds4_overlay.transport.routes import PLACEMENTS, Placement, Route, routes_over

FORMAT_OF = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}

_FIRST_CALL = abi.SEQUENCE_PERIOD - 6  # So that every self-test crosses the wrap.
# About what PCIe carries in one round trip. A call that reads less may as well read too early.
_PROBE_ABOVE_BYTES = 32 * KIB
_CLOSE_SECONDS = 5.0


class StreamChannelMap:
    """Assigns channels to streams round-robin, in the order of the streams' first calls.

    Calls on one channel must run one after another. Ranks that run the same program assign alike.
    If not, the calls' tags differ, and they fail.
    """

    def __init__(self, num_channels: int) -> None:
        self._num_channels = num_channels
        self._channels: dict[int, int] = {}
        self._last: dict[tuple[int, bool], tuple[int, int | None]] = {}

    def assign(self, stream: int, capture: int | None) -> tuple[int, int | None]:
        """Returns the channel for a call, and the stream that must finish with it first, if any.

        A captured call does not run now, so it follows only calls of the same capture.
        """
        channel = self._channels.setdefault(stream, len(self._channels) % self._num_channels)
        key = (channel, capture is None)
        last_stream, last_capture = self._last.get(key, (stream, capture))
        self._last[key] = (stream, capture)
        return channel, last_stream if last_stream != stream and last_capture == capture else None


class Communicator:
    """Loads the kernel and launches it. All ranks construct, `open`, `discard` and `keep_only`."""

    def __init__(
        self, group: BootstrapGroup, backend: DeviceBackend, max_bytes: int, num_channels: int
    ) -> None:
        self.group, self.backend = group, backend
        self.max_bytes, self.num_channels = max_bytes, num_channels
        self.unavailable: dict[Placement, str] = {}  # Forbidden, or could not be mapped.
        self.broken: dict[Placement, str] = {}  # Mapped, but failed the self-test.
        self._buffers: dict[Placement, PeerBuffers] = {}
        self._histories: dict[Placement, Region] = {}
        self._views: dict[Placement, list[ChannelView]] = {}
        self._streams = StreamChannelMap(num_channels)
        self._tag = 0
        self.devices = group.gather(backend.info)
        group.run_or_raise(lambda: backend.load(group.size, self.devices.count(backend.info)))
        self.health = group.run_or_raise(lambda: HealthMonitor(group.rank))
        handles = group.gather(self.health.segment.handle)

        def map_status_and_state() -> tuple[int, int]:
            self.health.attach(handles)
            # A line for the `failed` word, then one for each channel's state. They are never freed,
            # since a graph may be replayed after `close`.
            private_bytes = (1 + len(PLACEMENTS) * num_channels) * LINE_BYTES
            status = backend.map_host(self.health.segment).address
            return status, backend.private_memory(private_bytes).address

        self._status, self._failed = group.run_or_raise(map_status_and_state)

    @property
    def placements(self) -> list[Placement]:
        return list(self._buffers)

    def notes(self) -> list[str]:
        return [f"no {placement}: {why}" for placement, why in self.unavailable.items()] + [
            f"{placement} failed its self-test: {why}" for placement, why in self.broken.items()
        ]

    def largest_call(self, route: Route) -> int:
        one_shot_bytes = self._layout(route.placement).one_shot_bytes
        return self.max_bytes if route.two_shot else min(self.max_bytes, one_shot_bytes)

    def routes_for(self, num_bytes: int) -> list[Route]:
        return [r for r in routes_over(self.placements) if num_bytes <= self.largest_call(r)]

    def _layout(self, placement: Placement) -> ChannelLayout:
        return ChannelLayout(self.group.size, self.max_bytes, at_sender=placement != "push")

    def open(self, placement: Placement) -> None:
        layout, me, channels = self._layout(placement), self.group.rank, self.num_channels
        buffers = self._buffers[placement] = PeerBuffers(
            self.group, self.backend, channels * layout.shared_bytes, on_host=placement == "host"
        )

        def view(channel: int, history: int) -> ChannelView:
            ranks = range(layout.world)
            starts = [buffers.address(rank) + channel * layout.shared_bytes for rank in ranks]

            def mailbox(sender: int, receiver: int) -> int:
                if layout.at_sender:
                    return starts[sender] + LINE_BYTES
                index = sender - (sender > receiver)
                return starts[receiver] + LINE_BYTES + index * layout.mailbox_bytes

            line = 1 + PLACEMENTS.index(placement) * channels + channel
            state = self._failed + line * LINE_BYTES
            self.backend.write(state, bytes(ChannelState(_FIRST_CALL << abi.SEQUENCE_SHIFT)))
            return ChannelView(
                send_to=tuple(mailbox(me, peer) for peer in ranks),
                receive_from=tuple(mailbox(peer, me) for peer in ranks),
                doorbells=tuple(starts),
                history=history + channel * layout.history_bytes,
                state=state,
                failed=self._failed,
                status=self._status,
                rank=me,
                at_sender=layout.at_sender,
                buffer_packs=layout.buffer_bytes // PACK_BYTES,
                broadcast_packs=layout.broadcast_bytes // PACK_BYTES,
                slice_packs=layout.slice_bytes // PACK_BYTES,
                spin_polls=self.backend.spin_polls(placement),
                probe_above_packs=_PROBE_ABOVE_BYTES // (layout.world - 1) // PACK_BYTES,
            )

        def views() -> list[ChannelView]:
            history = 0
            if num_bytes := channels * layout.history_bytes:
                self._histories[placement] = self.backend.private_memory(num_bytes)
                history = self._histories[placement].address
            return [view(channel, history) for channel in range(channels)]

        self._views[placement] = self.group.run_or_raise(views)

    def discard(self, placement: Placement) -> None:
        """Frees a placement during start-up, and clears the failure that it may have caused."""
        self.backend.drain_all(2 * _CLOSE_SECONDS)
        self.keep_only(set(self.placements) - {placement})
        self.backend.write(self._failed, bytes(4))
        self.health.reset()

    def keep_only(self, placements: set[Placement]) -> None:
        """Frees the other placements, and forgets the streams and the calls of start-up."""
        for placement in self.placements:
            if placement not in placements:
                self._views.pop(placement, None)
                self._buffers.pop(placement).discard()
                if history := self._histories.pop(placement, None):
                    history.release()
        self._streams = StreamChannelMap(self.num_channels)
        self._tag = 0  # Ranks that failed at different calls have counted differently.

    def reduce(
        self, route: Route, tensor: torch.Tensor, out: torch.Tensor, channel: int | None = None
    ) -> torch.Tensor:
        """Queues one call. Both tensors are contiguous and 16-byte aligned."""
        if not 0 < tensor.nbytes <= self.largest_call(route):
            raise ValueError(f"{route} has no room for {tensor.nbytes} bytes")
        if channel is None:
            channel, earlier_stream = self._streams.assign(*self.backend.current_stream())
            if earlier_stream is not None:
                self.backend.wait_for(earlier_stream)
        self._tag = tag = (self._tag + 1) % 2**32
        number = FORMAT_OF[tensor.dtype]
        call = Call(tensor.data_ptr(), out.data_ptr(), tensor.nbytes, number, route.two_shot, tag)
        self.backend.launch(self._views[route.placement][channel], call)
        return out

    def finished_calls(self) -> int:
        """Reads the kernel's own count, which includes graph replays. It wraps, on each channel."""
        states = (view.state for views in self._views.values() for view in views)
        read = (self.backend.read(state, sizeof(ChannelState)) for state in states)
        numbers = (ChannelState.from_buffer_copy(s).sequence >> abi.SEQUENCE_SHIFT for s in read)
        return sum((number - _FIRST_CALL) % abi.SEQUENCE_PERIOD for number in numbers)

    def close(self) -> None:
        """Frees all that no stuck kernel or peer may still use. No peer needs to be alive."""
        self.health.stop_watching()
        self.health.set_timeout(_CLOSE_SECONDS)
        if not self.backend.drain_all(2 * _CLOSE_SECONDS):
            return
        # A graph replayed from now on finds this set, and touches nothing but its own tensors.
        self.backend.write(self._failed, b"\1\0\0\0")
        while self._histories:
            self._histories.popitem()[1].release()
        for buffers in self._buffers.values():
            buffers.detach()
        exported = any(placement != "host" for placement in self._buffers)
        all_left = self.health.leave(_CLOSE_SECONDS if exported else 0)
        for placement, buffers in self._buffers.items():
            if all_left or placement == "host":
                buffers.free()
        self._buffers.clear()
        self._views.clear()

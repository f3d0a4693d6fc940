"""The sizes of a channel's memory. csrc/at_receiver.h and csrc/at_sender.h give its use."""

from typing import NamedTuple

from vllm_ds4_overlay.base.units import KIB, ceil_div, round_up
from vllm_ds4_overlay.transport import abi

# One-shot moves N/2 times the bytes of two-shot, so it gets little room beyond two-shot's own.
_ONE_SHOT_BYTES = 256 * KIB


class ChannelLayout(NamedTuple):
    world: int
    max_bytes: int
    at_sender: bool

    @property
    def slice_bytes(self) -> int:
        return round_up(ceil_div(self.max_bytes, self.world), abi.LINE_BYTES)

    @property
    def one_shot_bytes(self) -> int:
        """The largest one-shot call."""
        return max(self.slice_bytes, min(self.max_bytes, _ONE_SHOT_BYTES))

    @property
    def broadcast_bytes(self) -> int:
        """The header's line, and a one-shot's data or a slice of sums."""
        return abi.LINE_BYTES + round_up(self.one_shot_bytes, abi.LINE_BYTES)

    @property
    def buffer_bytes(self) -> int:
        if self.at_sender:
            return self.broadcast_bytes + (self.world - 1) * self.slice_bytes
        return max(self.broadcast_bytes, abi.LINE_BYTES + 2 * self.slice_bytes)

    @property
    def mailbox_bytes(self) -> int:
        return self.buffer_bytes * (abi.SENDER_BUFFERS if self.at_sender else abi.RECEIVER_BUFFERS)

    @property
    def shared_bytes(self) -> int:
        """What each rank shares with its peers: its doorbell's line, and its mailboxes."""
        return abi.LINE_BYTES + self.mailbox_bytes * (1 if self.at_sender else self.world - 1)

    @property
    def history_bytes(self) -> int:
        """What each rank keeps to itself: a copy of its mailbox, and of what it reads of others."""
        read = (self.world - 1) * (self.broadcast_bytes + self.slice_bytes)
        return abi.SENDER_BUFFERS * (self.buffer_bytes + read) if self.at_sender else 0

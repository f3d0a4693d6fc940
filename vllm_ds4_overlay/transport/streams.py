"""Which channel a stream uses. Calls on one channel must run one after another."""


class ChannelDealer:
    """Deals channels to streams in the order they first call, and then round again.

    Ranks that run the same program deal alike. If they do not, the calls' tags differ and fail.
    """

    def __init__(self, num_channels: int) -> None:
        self._num_channels = num_channels
        self._channels: dict[int, int] = {}
        self._last: dict[tuple[int, bool], tuple[int, int | None]] = {}

    def enter(self, stream: int, capture: int | None) -> tuple[int, int | None]:
        """The channel for a call, and the stream that must finish with it first, if any.

        A captured call does not run now, so it follows only calls of the same capture.
        """
        channel = self._channels.setdefault(stream, len(self._channels) % self._num_channels)
        key = (channel, capture is None)
        last_stream, last_capture = self._last.get(key, (stream, capture))
        self._last[key] = (stream, capture)
        return channel, last_stream if last_stream != stream and last_capture == capture else None

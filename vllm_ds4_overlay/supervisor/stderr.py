"""The supervisor's stderr. A thread writes it, so that a reader who stops holds nothing else up."""

import os
import select
import sys
import threading
import time
from collections import deque
from functools import partial

from vllm_ds4_overlay.base.units import MIB
from vllm_ds4_overlay.supervisor.background import Writer

_STDERR = 2
_BACKLOG_BYTES = 8 * MIB
_RECENT_LINES = 2000
_IDLE_SECONDS = 3.0


def _send(_: object, data: bytes) -> None:
    # Not through sys.stderr, whose lock a blocked thread would hold when Python exits.
    while data:
        try:
            data = data[os.write(_STDERR, data) :]
        except BlockingIOError:
            select.select([], [_STDERR], [])


class Recent:
    """The newest lines, for `vllm-ds4 logs`."""

    def __init__(self) -> None:
        self._lines: deque[str] = deque(maxlen=_RECENT_LINES)
        self._count, self._lock = 0, threading.Lock()

    def add(self, line: str) -> None:
        with self._lock:
            self._lines.append(line)
            self._count += 1

    def describe(self) -> dict[str, object]:
        with self._lock:
            return {"count": self._count, "lines": list(self._lines)}


recent = Recent()
_writer = Writer(_send, _BACKLOG_BYTES)
drain = partial(_writer.flush, _IDLE_SECONDS)


def write(line: str, remember: bool = True) -> None:
    if remember:
        recent.add(line)
    if sys.__stderr__:  # if it was closed at the start, its number is now another file's
        _writer.put(object(), f"{line}\n")  # a key of its own, so that it replaces no line


def say(text: str) -> None:
    write(f"vllm-ds4: {time.strftime('%F %T')} {text}")


def warn(text: str) -> None:
    write(f"vllm-ds4: warning: {text}")

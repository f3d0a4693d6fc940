"""The supervisor's stderr. A thread writes it, so that a reader who stops holds nothing else up."""

import contextlib
import os
import select
import sys
import threading
import time
from collections import deque

from vllm_ds4_overlay.base.units import MIB

_STDERR = 2
_BACKLOG_BYTES = 8 * MIB
_RECENT_LINES = 2000
_IDLE_SECONDS, _DRAIN_SECONDS = 3.0, 10.0


class Backlog:
    """Lines on their way to a file descriptor. When too many wait, the oldest are dropped."""

    def __init__(self, descriptor: int, max_bytes: int = _BACKLOG_BYTES) -> None:
        self._descriptor, self._max_bytes = descriptor, max_bytes
        self._lines: deque[bytes] = deque()
        self._num_bytes = self._dropped = 0
        self._writing = False
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def add(self, line: str) -> None:
        data = f"{line}\n".encode(errors="backslashreplace")
        with self._changed:
            self._lines.append(data)
            self._num_bytes += len(data)
            while self._num_bytes > self._max_bytes and len(self._lines) > 1:
                self._num_bytes -= len(self._lines.popleft())
                self._dropped += 1
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, daemon=True)
                self._thread.start()
            self._changed.notify_all()

    def drain(self) -> None:
        """Waits for the last lines while somebody reads them, and for a few seconds at most."""
        deadline = time.monotonic() + _DRAIN_SECONDS
        with self._changed:
            while (self._lines or self._writing) and time.monotonic() < deadline:
                if not self._changed.wait(_IDLE_SECONDS):
                    return

    def _run(self) -> None:
        while True:
            with self._changed:
                self._writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._lines)
                data, dropped = self._lines.popleft(), self._dropped
                self._num_bytes -= len(data)
                self._dropped, self._writing = 0, True
            if dropped:
                self._send(b"vllm-ds4: %d lines were dropped while nobody read them\n" % dropped)
            self._send(data)

    def _send(self, data: bytes) -> None:
        # Not through sys.stderr, whose lock a blocked thread would hold when Python exits.
        with contextlib.suppress(OSError):  # a closed terminal is no reason to abandon a service
            while data:
                try:
                    data = data[os.write(self._descriptor, data) :]
                except BlockingIOError:
                    select.select([], [self._descriptor], [])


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
_backlog = Backlog(_STDERR)
drain = _backlog.drain


def write(line: str, remember: bool = True) -> None:
    if remember:
        recent.add(line)
    if sys.__stderr__:  # if it was closed at the start, its number is now another file's
        _backlog.add(line)


def say(text: str) -> None:
    write(f"vllm-ds4: {time.strftime('%F %T')} {text}")


def warn(text: str) -> None:
    write(f"vllm-ds4: warning: {text}")

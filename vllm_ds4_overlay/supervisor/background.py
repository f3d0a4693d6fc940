"""Threads for what may hang, such as a disk or a pipe that nobody reads. None holds up an exit."""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future

_PATIENCE_SECONDS = 5.0


def in_background[T](operation: Callable[[], T]) -> Future[T]:
    """Python would wait for an executor's thread as it exits."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(operation())
        except Exception as error:  # raised again by `result`
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def attempt[T](operation: Callable[[], T]) -> T | None:
    """Runs a disk operation. None if it fails, or has not ended within a few seconds."""
    try:
        return in_background(operation).result(_PATIENCE_SECONDS)
    except OSError:  # which a TimeoutError is too
        return None


class Writer[Key]:
    """Calls `write` from a thread, in order. Data that waits gives way to newer data of its key.

    When more than `max_bytes` wait, the oldest are dropped, and a line before the next says so.
    """

    def __init__(self, write: Callable[[Key, bytes], None], max_bytes: float = math.inf) -> None:
        self.error: OSError | None = None  # of the latest write
        self._write, self._max_bytes = write, max_bytes
        self._waiting: OrderedDict[Key, bytes] = OrderedDict()
        self._num_bytes = self._dropped = 0
        self._started = self._writing = False
        self._changed = threading.Condition()

    def put(self, key: Key, text: str) -> None:
        data = text.encode(errors="backslashreplace")
        with self._changed:
            self._num_bytes += len(data) - len(self._waiting.pop(key, b""))
            self._waiting[key] = data
            while self._num_bytes > self._max_bytes and len(self._waiting) > 1:
                self._take()
                self._dropped += 1
            if not self._started:
                threading.Thread(target=self._run, daemon=True).start()
                self._started = True
            self._changed.notify_all()

    def flush(self, patience: float = _PATIENCE_SECONDS) -> None:
        """Waits for the last writes while they get anywhere, and for a few seconds at most."""
        deadline = time.monotonic() + 2 * _PATIENCE_SECONDS
        with self._changed:
            while (self._waiting or self._writing) and time.monotonic() < deadline:
                if not self._changed.wait(patience):
                    return

    def _take(self) -> tuple[Key, bytes]:
        key, data = self._waiting.popitem(last=False)
        self._num_bytes -= len(data)
        return key, data

    def _run(self) -> None:
        while True:
            with self._changed:
                self._writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._waiting)
                (key, data), dropped = self._take(), self._dropped
                self._dropped, self._writing = 0, True
            if dropped:
                data = b"vllm-ds4: %d lines were dropped while nobody read them\n" % dropped + data
            try:
                self._write(key, data)
                self.error = None
            except OSError as error:  # a full disk or a closed terminal ends no service
                self.error = error

"""What the long commands share: lines of progress, and a clean end on a signal."""

import signal
import sys
import time
from collections.abc import Callable


def on_stop_signals(handler: Callable[[int, object], object]) -> None:
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) != signal.SIG_IGN:  # as under nohup
            signal.signal(stop, handler)


def unwind_on_signals() -> None:
    """SIGTERM and SIGHUP then clean up as Ctrl-C does."""
    on_stop_signals(lambda number, _: sys.exit(128 + number))


def progress_printer() -> Callable[[str], None]:
    started = time.monotonic()

    def progress(text: str) -> None:
        print(f"[{time.monotonic() - started:3.0f} s] {text}", file=sys.stderr, flush=True)

    return progress

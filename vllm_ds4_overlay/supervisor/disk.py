"""The state folder. It may be full, read-only or on a mount that hangs, and serving goes on."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

_PATIENCE_SECONDS = 5.0


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "vllm-ds4"


def in_background[T](operation: Callable[[], T]) -> Future[T]:
    """Runs what may hang on a disk. Unlike an executor's thread, this one holds up no exit."""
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


def replace_file(path: Path, text: str) -> None:
    """Writes a file atomically. Logs can hold prompts, so only the owner may read it.

    Unlike `files.write_whole` it has one draft name, so being killed leaves no litter.
    """
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.new")
    draft.touch(mode=0o600)
    draft.write_text(text, encoding="utf-8", errors="replace")
    draft.replace(path)


class Writer:
    """Writes files from a thread, in order. A text that still waits gives way to a newer one."""

    def __init__(self) -> None:
        self.error: OSError | None = None  # of the latest write
        self._waiting: dict[Path, str | None] = {}
        self._writing = False
        self._changed = threading.Condition()
        threading.Thread(target=self._run, daemon=True).start()

    def put(self, path: Path, text: str | None) -> None:
        """Queues a write, or with None the file's removal."""
        with self._changed:
            self._waiting.pop(path, None)
            self._waiting[path] = text
            self._changed.notify_all()

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not (self._waiting or self._writing), _PATIENCE_SECONDS)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._waiting)
                path = next(iter(self._waiting))
                text, self._writing = self._waiting.pop(path), True
            try:
                if text is None:
                    path.unlink(missing_ok=True)
                else:
                    replace_file(path, text)
                self.error = None
            except OSError as error:
                self.error = error

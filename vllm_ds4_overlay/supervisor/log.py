"""One node's log for one run: passed on, remembered in part, and read for progress and causes."""

import contextlib
import re
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import IO

KEPT_LINES = 200
_LONGEST_LINE = 4096
_REMEMBERED_LINES = 4096
_CAUSE_SECONDS = 120
_OUR_PROBE = '"GET /health HTTP/1.1" 200'  # it would be most of an idle server's log
# A hung vLLM repeats the same warning for ever, and only its time changes.
_TIME = re.compile(r"(\d+[-/])*\d*[ T]?\d\d:\d\d:\d\d([.,]\d+)?")
# A server that never gets ready logs each probe, with a new client port every time.
_REQUEST = re.compile(r"\b(GET|HEAD)\W+/")
_ERROR = re.compile(r"\b(\w*(Error|Exception)|error): \S.*")
_REFUSAL = re.compile(r"\b(BadInputError|VllmChangedError|ValidationError): ")


class Log:
    def __init__(self, prefix: str, secrets: Sequence[str]) -> None:
        self._prefix = prefix
        self._secrets = [re.compile(rf"(?<!\w){re.escape(s)}(?!\w)") for s in secrets if s]
        self._seen: set[int] = set()
        self.tail: deque[str] = deque(maxlen=KEPT_LINES)
        self.new_lines = 0
        self._error, self._error_at, self._serving = "", 0.0, False

    @property
    def first_error(self) -> str:
        """The cause: later errors only report it. One that the service has got over is none."""
        old = self._serving and time.monotonic() - self._error_at > _CAUSE_SECONDS
        return "" if old else self._error

    @property
    def refused(self) -> bool:
        return bool(_REFUSAL.match(self.first_error))

    def serving(self) -> None:
        self._error, self._serving = "", True

    def follow(self, stream: IO[str], is_quiet: Callable[[], bool]) -> None:
        while line := stream.readline(_LONGEST_LINE):
            if _OUR_PROBE in line:
                continue
            for secret in self._secrets:
                line = secret.sub("<secret>", line)
            self._note(line := line.rstrip("\n"))
            if not is_quiet():
                write(f"{self._prefix}{line}")

    def _note(self, line: str) -> None:
        if not line.strip():
            return
        self.tail.append(line)
        if not _REQUEST.search(line) and (digest := hash(_TIME.sub("", line))) not in self._seen:
            if len(self._seen) >= _REMEMBERED_LINES:
                self._seen.clear()
            self._seen.add(digest)
            self.new_lines += 1
        if not self.first_error and "WARNING" not in line and (error := _ERROR.search(line)):
            self._error, self._error_at = error[0][:500], time.monotonic()


def write(line: str) -> None:
    with contextlib.suppress(OSError):  # a closed terminal is no reason to abandon a service
        sys.stderr.write(f"{line}\n")

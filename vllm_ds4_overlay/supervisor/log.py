"""One node's log for one run: passed on, remembered in part, and read for progress and causes."""

import re
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import IO

from vllm_ds4_overlay.base.heartbeat import DEATH
from vllm_ds4_overlay.base.secrets import redact
from vllm_ds4_overlay.launch.first_error import error_in
from vllm_ds4_overlay.supervisor.stderr import write

KEPT_LINES = 200
_LONGEST_LINE = 4096
_HELD_CHARACTERS = 32768  # of a line that has not ended; no secret is nearly as long
_REMEMBERED_LINES = 4096
_CAUSE_SECONDS = 120
_OUR_PROBE = '"GET /health HTTP/1.1" 200'  # it would be most of an idle server's log
# Scrapes and other polls go to stderr, but would push all else out of the lines that are kept.
_POLL = re.compile(r'"(GET|HEAD) /\S* HTTP/[\d.]+" [1-4]\d\d\b')
# A hung vLLM repeats the same warning for ever, and only its time changes.
_TIME = re.compile(r"(\d+[-/])*\d*[ T]?\d\d:\d\d:\d\d([.,]\d+)?")
# A server that never gets ready logs each probe, with a new client port every time.
_REQUEST = re.compile(r"\b(GET|HEAD)\W+/")
_REFUSAL = re.compile(r"(\w+\.)*(BadInputError|VllmChangedError|ValidationError): ")


class Log:
    def __init__(self, prefix: str, secrets: Sequence[str]) -> None:
        self._prefix, self._secrets = prefix, secrets
        self._seen: set[int] = set()
        self.tail: deque[str] = deque(maxlen=KEPT_LINES)
        self.deaths: deque[re.Match[str]] = deque(maxlen=KEPT_LINES)
        self.new_lines = 0
        self._error, self._error_at, self._serving = "", 0.0, False

    @property
    def first_error(self) -> str:
        """The error that caused the others, unless the service has since got over it."""
        old = self._serving and time.monotonic() - self._error_at > _CAUSE_SECONDS
        return "" if old else self._error

    @property
    def refused(self) -> bool:
        return bool(_REFUSAL.match(self.first_error))

    def serving(self) -> None:
        self._error, self._serving = "", True

    def follow(self, stream: IO[str], is_quiet: Callable[[], bool]) -> None:
        for text in _redacted(stream, self._secrets):
            if _OUR_PROBE in text:
                continue
            for start in range(0, len(text) or 1, _LONGEST_LINE):
                line = text[start : start + _LONGEST_LINE]
                if remember := not _POLL.search(line):
                    self._note(line)
                if not is_quiet():
                    write(f"{self._prefix}{line}", remember)

    def _note(self, line: str) -> None:
        if not line.strip():
            return
        self.tail.append(line)
        if death := DEATH.search(line):
            self.deaths.append(death)
        if not _REQUEST.search(line) and (digest := hash(_TIME.sub("", line))) not in self._seen:
            if len(self._seen) >= _REMEMBERED_LINES:
                self._seen.clear()
            self._seen.add(digest)
            self.new_lines += 1
        if not self.first_error and (error := error_in(line)):
            self._error, self._error_at = error[:500], time.monotonic()


def _redacted(stream: IO[str], secrets: Sequence[str]) -> Iterator[str]:
    """Yields each line without secrets. A very long one comes in parts, never cut in a secret."""
    held = ""
    while more := stream.readline(_HELD_CHARACTERS):
        held += more
        if held.endswith("\n"):
            yield redact(held[:-1], secrets)
            held = ""
        elif len(held) >= 2 * _HELD_CHARACTERS:
            if cut := _safe_cut(held, secrets):
                yield redact(held[:cut], secrets)
                held = held[cut:]
                continue
            while more and not more.endswith("\n"):
                more = stream.readline(_HELD_CHARACTERS)
            yield "(the rest of a long line is left out, as it may be a secret)"
            held = ""
    if held:
        yield redact(held, secrets)


def _safe_cut(text: str, secrets: Sequence[str]) -> int | None:
    """A place well before the end, where redacting each side hides what redacting all does."""
    whole, latest = redact(text, secrets), len(text) - _HELD_CHARACTERS // 2
    for cut in (latest - step**3 for step in range(32)):
        if redact(text[:cut], secrets) + redact(text[cut:], secrets) == whole:
            return cut
    return None

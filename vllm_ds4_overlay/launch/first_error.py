"""The cause of a failed start in vLLM's log: the earliest exception. Later ones report it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

# The process, and then the level, the time and the logger's place.
_PREFIX = re.compile(r"(\(\S+ pid=\d+\) )?(?:([A-Z]+) [\d-]+ [\d:]+ \[[^\]]*\] )?")
_ERROR = re.compile(r"(?:[\w.]*(?:Error|Exception)|(?:\w+\.)+[A-Z]\w*|\S.* error): .*|[\w.]*Error")
# A compiler's and pydantic's first line only announces the reason.
_ANNOUNCEMENT = re.compile(r".*(:|validation errors? for \w+)")
_REASON = re.compile(r"\berror\b|Error\(")
_FRAME = re.compile(r' *File "(?:.*site-packages/)?(.*)", line (\d+), in (.*)')


class FirstError(NamedTuple):
    message: str
    place: str | None  # the innermost frame of its traceback


def first_error(log: str) -> FirstError | None:
    places: dict[str | None, str] = {}
    lines = _lines(log)
    for process, text in lines:
        if frame := _FRAME.fullmatch(text):
            places[process] = f"raised in {frame[3]} at {frame[1]}:{frame[2]}"
        elif _ERROR.fullmatch(text):
            if _ANNOUNCEMENT.fullmatch(text):
                reasons = (t for p, t in lines if p == process and _REASON.search(t))
                text = f"{text} {next(reasons, '').strip()}".strip()
            return FirstError(text, places.get(process))
    return None


def _lines(log: str) -> Iterator[tuple[str | None, str]]:
    """Each line's process and text."""
    for line in log.splitlines():
        prefix = _PREFIX.match(line)
        assert prefix is not None
        if prefix[2] not in ("DEBUG", "INFO", "WARNING"):  # vLLM got over those
            yield prefix[1], line[prefix.end() :]

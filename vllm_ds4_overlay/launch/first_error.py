"""The cause of a failed start in vLLM's log: the earliest exception. Later ones report it."""

import re
from typing import NamedTuple

# The process, and then the level, the time and the logger's place.
_PREFIX = re.compile(r"(\(\S+ pid=\d+\) )?(?:([A-Z]+) [\d-]+ [\d:]+ \[[^\]]*\] )?")
_ERROR = re.compile(r"(?:[\w.]*(?:Error|Exception)|\S.* error): .*|[\w.]*Error")
_FRAME = re.compile(r' *File "(?:.*site-packages/)?(.*)", line (\d+), in (.*)')


class FirstError(NamedTuple):
    message: str
    place: str | None  # the innermost frame of its traceback


def first_error(log: str) -> FirstError | None:
    places: dict[str | None, str] = {}
    for line in log.splitlines():
        prefix = _PREFIX.match(line)
        assert prefix is not None
        process, level, text = prefix[1], prefix[2], line[prefix.end() :]
        if level in ("DEBUG", "INFO", "WARNING"):  # vLLM got over those
            continue
        if frame := _FRAME.fullmatch(text):
            places[process] = f"raised in {frame[3]} at {frame[1]}:{frame[2]}"
        elif _ERROR.fullmatch(text):
            return FirstError(text, places.get(process))
    return None

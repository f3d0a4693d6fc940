"""Reading and writing results and recordings, without ever losing one."""

import contextlib
import fcntl
import itertools
import json
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from vllm_ds4_overlay.base.errors import BadInputError, Ds4Error
from vllm_ds4_overlay.base.files import read_small, write_whole
from vllm_ds4_overlay.base.units import MIB
from vllm_ds4_overlay.client.display import excerpt

# Days of samples fit in these. A parsed value takes a hundred times its text, and an object more.
_LARGEST_BYTES, _MOST_VALUES, _MOST_OBJECTS = 32 * MIB, 1_000_000, 100_000


class Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


def require_new(path: Path) -> None:
    """Refuses a name that is taken or cannot be written, before the work, which can take hours."""
    if os.path.lexists(path):
        raise _taken(path)
    if not os.access(path.parent, os.W_OK | os.X_OK):
        raise BadInputError(f"cannot write {path}: {path.parent} is not a writable folder")


def _taken(path: Path) -> BadInputError:
    return BadInputError(f"{path} exists: name a new file, or remove that one")


@contextlib.contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Holds a new name during the work, so that a second run cannot take it meanwhile.

    The hold is a lock on an empty file, so the empty file that a killed run leaves is free.
    """
    if not _is_empty_file(path):
        require_new(path)
    with contextlib.ExitStack() as stack:
        try:
            fcntl.flock(stack.enter_context(path.open("ab")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _taken(path) from None
        except OSError as error:
            raise BadInputError(f"cannot write {path}: {error.strerror}") from None
        try:
            yield
        finally:
            if _is_empty_file(path):
                path.unlink()


def _is_empty_file(path: Path) -> bool:
    return os.path.lexists(path) and stat.S_ISREG(path.lstat().st_mode) and not path.stat().st_size


def unused(stem: str, suffix: str = ".json") -> Path:
    names = (f"{stem}-{n}{suffix}" if n > 1 else stem + suffix for n in itertools.count(1))
    return next(path for path in map(Path, names) if not os.path.lexists(path))


def write(path: Path, text: str) -> None:
    try:
        write_whole(path, f"{text}\n".encode(errors="replace"))
    except OSError as error:
        raise Ds4Error(f"cannot save {path}: {error.strerror}") from None


def _bounded(number: float) -> float:
    """Refuses a number beyond any measurement, so that no ratio of two can overflow."""
    if number and not 1e-100 < abs(number) < 1e100:
        raise ValueError("a number is out of range")
    return number


def read_json(path: Path) -> Any:
    data = read_small(path, _LARGEST_BYTES)
    objects = data.count(b"{")
    if objects > _MOST_OBJECTS or objects + data.count(b"[") + data.count(b",") > _MOST_VALUES:
        raise BadInputError(f"{path} holds more values than any result; is it the right file?")
    try:
        document = json.loads(
            data, parse_int=lambda n: _bounded(int(n)), parse_float=lambda n: _bounded(float(n))
        )
        json.dumps(document, ensure_ascii=False).encode()  # half a character cannot be printed
        return document
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"cannot read {path} as JSON: {error}") from error


def validate[T: BaseModel](model: type[T], document: Any, path: Path, expected: str) -> T:
    try:
        return model.model_validate(document)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        if first["loc"] == ("version",) and first["type"] == "literal_error":
            raise BadInputError(f"{path} has a newer format: upgrade vllm-ds4-overlay") from error
        where = excerpt(".".join(map(str, first["loc"]))) or "the document"
        raise BadInputError(f"{path} is not {expected} ({where}: {first['msg']})") from error

"""Reads a file of bounded size, and writes a file whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.units import format_bytes


def read_small(path: Path, max_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > max_bytes:
        raise BadInputError(f"{path} is over {format_bytes(max_bytes)}; is it the right file?")
    return data


def write_whole(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new one, never a part. An `OSError` names `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with _draft(path, content, 0o666) as draft:
        draft.replace(path)


def write_new(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Raises `FileExistsError` where `path` exists. A write that fails leaves no file."""
    with _draft(path, content, mode) as draft:
        path.touch(exist_ok=False)  # claims the name, also where there are no hard links
        draft.replace(path)


@contextmanager
def _draft(path: Path, content: bytes, mode: int) -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.touch(mode)
            draft.write_bytes(content)
            yield draft
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None

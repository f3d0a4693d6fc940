"""Files that are slow to make and safe to delete: compiled kernels and timings."""

import fcntl
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from vllm_ds4_overlay.base.files import write_whole


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def cache_path(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vllm-ds4" / name


@contextmanager
def built_once(name: str, build: Callable[[], bytes]) -> Iterator[Path]:
    """The cached file. One process builds it while the others wait; a read-only home only slows.

    A file that does not match its checksum is built again, since loading it could crash.
    """
    path = cache_path(name)
    if not _is_intact(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not _is_intact(path):
                    write_whole(path, content := build())
                    write_whole(_checksum_path(path), _checksum(content))
        except OSError:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, name).write_bytes(build())
                yield Path(folder, name)
            return
    yield path


def _is_intact(path: Path) -> bool:
    try:
        return _checksum(path.read_bytes()) == _checksum_path(path).read_bytes()
    except OSError:
        return False


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _checksum_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.sha256")

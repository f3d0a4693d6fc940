"""Shared host memory with no name.

A segment is a memfd, which peers open through /proc. Only its owner's user can, it does not count
against /dev/shm, and the kernel frees it with its last user, however that process ends.
"""

import ctypes
import fcntl
import mmap
import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

from vllm_ds4_overlay.base import libc
from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.base.units import format_bytes, round_up
from vllm_ds4_overlay.base.variables import Variable


class SegmentHandle(NamedTuple):
    path: str
    inode: int


def host_identity() -> tuple[str, int]:
    """Names the kernel and the PID namespace, which processes that share segments must share."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return boot, Path("/proc/self/ns/pid").stat().st_ino


class Segment:
    """A mapped memfd. Only `close` unmaps it, never the garbage collector: a GPU may pin it."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self.num_bytes = os.fstat(fd).st_size
        access = mmap.PROT_READ | mmap.PROT_WRITE
        self.address: int = _libc().mmap(None, self.num_bytes, access, mmap.MAP_SHARED, fd, 0)
        if self.address == ctypes.c_void_p(-1).value:
            os.close(fd)
            raise Ds4Error(f"cannot map shared memory: {os.strerror(ctypes.get_errno())}")

    @classmethod
    def create(cls, num_bytes: int) -> "Segment":
        """Reserves zeroed memory in full, so that a shortage is an error and not a later SIGBUS."""
        try:
            fd = libc.memory_file("vllm-ds4-all-reduce")
        except OSError as error:
            raise Ds4Error(f"cannot make shared memory ({error.strerror})") from None
        try:
            os.fchmod(fd, 0o600)
            os.posix_fallocate(fd, 0, round_up(num_bytes, mmap.PAGESIZE))
            fcntl.flock(fd, fcntl.LOCK_EX)
        except OSError as error:
            os.close(fd)
            raise Ds4Error(
                f"cannot reserve {format_bytes(num_bytes)} of shared memory ({error.strerror}): "
                f"free some, or lower {Variable.ALLREDUCE_MAX_SIZE}"
            ) from None
        return cls(fd)

    @classmethod
    def attach(cls, handle: SegmentHandle) -> "Segment":
        try:
            fd = os.open(handle.path, os.O_RDWR)
        except OSError as error:
            raise Ds4Error(
                f"cannot open a peer's shared memory ({error.strerror}): run all ranks as one user"
            ) from None
        if os.fstat(fd).st_ino != handle.inode:
            os.close(fd)
            raise Ds4Error("a peer's shared memory is no longer there")
        return cls(fd)

    @property
    def handle(self) -> SegmentHandle:
        return SegmentHandle(f"/proc/{os.getpid()}/fd/{self._fd}", os.fstat(self._fd).st_ino)

    def creator_has_left(self) -> bool:
        """Tests the creator's lock, which the kernel drops when that process dies."""
        try:
            fcntl.flock(self._fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def leave(self) -> None:
        """Drops the lock and the descriptor, and keeps the mapping."""
        fcntl.flock(self._fd, fcntl.LOCK_UN)
        os.close(self._fd)

    def close(self) -> None:
        self.leave()
        _libc().munmap(self.address, self.num_bytes)


@cache
def _libc() -> ctypes.CDLL:
    library = libc.library()
    span = (ctypes.c_void_p, ctypes.c_size_t)
    library.mmap.argtypes = (*span, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    library.mmap.restype = ctypes.c_void_p
    library.munmap.argtypes = span
    return library

"""Linux calls, made through the C library.

Python's `os` has some of them only if it was built against a recent C library, which conda-forge's
and other portable builds are not. The C library that runs vLLM has them all.
"""

import ctypes
import os
from functools import cache

_MFD_CLOEXEC = 1
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def last_error() -> OSError:
    number = ctypes.get_errno()
    return OSError(number, os.strerror(number))


def memory_file(name: str) -> int:
    """Returns the descriptor of a new memfd, which a program started from here does not inherit."""
    descriptor: int = library().memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise last_error()
    return descriptor


def signal_when_parent_ends(number: int) -> None:
    """Has the kernel send this signal here when the thread that started this process ends."""
    _prctl(_PR_SET_PDEATHSIG, number)


def adopt_orphans() -> None:
    """Makes this process the parent of every descendant whose own parent ends."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _prctl(option: int, value: int) -> None:
    if library().prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))):
        raise last_error()

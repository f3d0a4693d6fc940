"""Finds the part of a weight file that a download never wrote.

A downloader that sets a file's length first leaves zeros where it did not get to: as holes, which
the file system lists, or as written bytes, which samples find. A checkpoint may hold zeros of its
own, such as a bias, padding or a pruned expert. Those fill whole rows, or lie among numbers that
are mostly zero too. A download's begin and end in the middle of dense rows, or at round offsets.
"""

import math
import os
import re
from bisect import bisect_right
from collections.abc import Iterator
from enum import IntEnum
from functools import cached_property
from heapq import merge
from pathlib import Path

from vllm_ds4_overlay.base.units import KIB, MIB
from vllm_ds4_overlay.checkpoint.headers import Header, StoredTensor

SHORTEST_RUN = 64 * KIB  # of written zeros; no downloader works in smaller pieces
_PAGE = 4 * KIB  # the shortest run that counts in a hole, or at the end of a file
_LONGEST_OWN_RUN = 64 * MIB
_SAMPLES = 16_384  # in a whole checkpoint: one for each 10 MiB of Flash
_SAMPLE = bytes(256)
_LONG_ROW = 512
_SLACK = 7  # the numbers beside a run may begin or end with zero bytes
_NEIGHBOURS = 512  # the bytes beside a run that tell how sparse the numbers are there
_CHANCE = 1e-6  # zeros that sparse numbers give more often than this are theirs
_TABLE = re.compile(r"(embed|head|tid2eid)(\.weight|\.scale)?$")  # whose rows may be unused
_MAY_BE_EMPTY = re.compile(r"experts\.|bias")


class _Edge(IntEnum):
    """Later ones are less often met by chance."""

    NONE = 0
    ANY_ROW = 1  # so short that most offsets are near an edge
    SHORT_ROW = 2
    ROW = 3
    TENSOR = 4


def sample_spacing(checkpoint_bytes: int) -> int:
    """Written zeros are found for certain if they are a little longer than this."""
    return max(SHORTEST_RUN // 2, checkpoint_bytes // _SAMPLES // _PAGE * _PAGE)


def first_unwritten(path: Path, header: Header, spacing: int) -> int | None:
    """An offset in the first run of zeros that is not the checkpoint's own, if there is one."""
    with path.open("rb", buffering=0) as opened:
        file = _WeightFile(opened.fileno(), header)
        stop = header.data_start  # of the last run that was judged
        for offset, shortest in merge(file.holes(), file.zero_samples(spacing)):
            if offset >= stop:
                start, stop = file.run_around(offset)
                is_long = stop - start >= (_PAGE if stop == header.file_bytes else shortest)
                if is_long and not file.owns(start, stop):
                    return start
    return None


class _WeightFile:
    def __init__(self, descriptor: int, header: Header) -> None:
        self._descriptor, self._header = descriptor, header
        self._start, self._end = header.data_start, header.file_bytes

    def holes(self) -> Iterator[tuple[int, int]]:
        """Where each begins, and the shortest run that counts there."""
        offset = self._start
        while offset < self._end:
            try:
                offset = os.lseek(self._descriptor, offset, os.SEEK_HOLE)
                if offset < self._end:
                    yield offset, _PAGE
                offset = os.lseek(self._descriptor, offset, os.SEEK_DATA)
            except OSError:  # no data follows, or this file system does not tell
                return

    def zero_samples(self, spacing: int) -> Iterator[tuple[int, int]]:
        last = max(self._start, self._end - len(_SAMPLE))
        offsets = [*range(self._start + -self._start % _PAGE, last, spacing), last]
        # Asked for together, the pages come from a cold disk in parallel and without read-ahead.
        if hasattr(os, "posix_fadvise"):
            for offset in offsets:
                os.posix_fadvise(self._descriptor, offset, len(_SAMPLE), os.POSIX_FADV_WILLNEED)
        for offset in offsets:
            if os.pread(self._descriptor, len(_SAMPLE), offset) == _SAMPLE:
                yield offset, SHORTEST_RUN

    def run_around(self, offset: int) -> tuple[int, int]:
        """The zeros on both sides of `offset`, followed no further than it takes to judge them."""
        start = stop = offset
        while stop < self._end and stop - start <= _LONGEST_OWN_RUN:
            piece = os.pread(self._descriptor, SHORTEST_RUN, stop)
            stop += (zeros := _count_zeros(piece))
            if zeros < SHORTEST_RUN:
                break
        while start > self._start and stop - start <= _LONGEST_OWN_RUN:
            size = min(SHORTEST_RUN, start - self._start)
            start -= (zeros := _count_zeros(os.pread(self._descriptor, size, start - size), -1))
            if zeros < size:
                break
        return start, stop

    def owns(self, start: int, stop: int) -> bool:
        """Whether the run can be the checkpoint's own."""
        before, after = self._slack(start - _NEIGHBOURS, start - 1), self._slack(stop, stop)
        first, last = self._edge_near(start + before, before), self._edge_near(stop, after)
        if stop - start > _LONGEST_OWN_RUN or first is _Edge.NONE:
            return False
        index = self._index_at(start + before)
        is_table = bool(_TABLE.search(self._names[index]))

        def begins_at(unit: int) -> bool:
            return -start % unit <= _SLACK

        def ends_at(unit: int) -> bool:
            return stop % unit <= _SLACK or stop == self._end

        # A downloader's pieces are whole pages, and in some files so are the rows. In a table,
        # where zero rows are usual, it takes rounder offsets to speak for a download.
        unit = SHORTEST_RUN if is_table or first is _Edge.TENSOR else _PAGE
        is_piece = (begins_at(unit) and ends_at(unit)) or (
            begins_at(_PAGE) and stop % MIB <= _SLACK
        )
        if stop == self._end:  # an edge anyway, so the start alone must tell
            if is_piece or start == self._start:
                return False
            if first is _Edge.TENSOR:
                return all(map(_MAY_BE_EMPTY.search, self._names[index:]))
            begin, end = self._tensors[-1].data_offsets
            is_padding = stop - start <= (end - begin) // 2
            return is_padding and first >= (_Edge.SHORT_ROW if is_table else _Edge.ROW)
        if last is _Edge.TENSOR:
            return first is _Edge.TENSOR or not (begins_at(SHORTEST_RUN) and is_piece)
        return min(first, last) >= _Edge.SHORT_ROW and not is_piece

    def _slack(self, offset: int, beside: int) -> int:
        """How far a run may reach past its rows, by the share of zeros in the bytes at `offset`.

        `beside` is the one of them that touches the run.
        A routing table's integers are mostly zero bytes, and so is a nearly dead FP4 expert.
        """
        neighbours = os.pread(self._descriptor, _NEIGHBOURS, max(offset, 0))
        tensor = self._tensors[self._index_at(beside)]
        begin, end = (max(0, self._start + at - offset) for at in tensor.data_offsets)
        if tensor.dtype == "F8_E8M0" and 0 not in neighbours[begin:end]:
            return 0  # no scale in use is as small as 2 ** -127
        zeros = neighbours.count(0)
        share = min(max(zeros, 1), _NEIGHBOURS - 1) / _NEIGHBOURS
        return max(_SLACK, int(math.log(_CHANCE, share)))

    def _edge_near(self, offset: int, slack: int) -> _Edge:
        """What begins at `offset`, or within `slack` bytes before it."""
        tensor = self._tensors[self._index_at(offset)]
        begin, end = tensor.data_offsets
        offset -= self._start + begin
        if offset <= slack:
            return _Edge.TENSOR
        row = (end - begin) // tensor.shape[0] if len(tensor.shape) > 1 else end - begin
        if offset % row > slack:
            return _Edge.NONE
        if row >= _LONG_ROW or tensor.dtype in ("I32", "I64"):  # a routing table
            return _Edge.ROW
        return _Edge.SHORT_ROW if row >= 8 * (slack + 1) else _Edge.ANY_ROW

    def _index_at(self, offset: int) -> int:
        return bisect_right(self._tensors, offset - self._start, key=_first_byte) - 1

    @cached_property
    def _names(self) -> list[str]:
        return [name for name, tensor in self._header.tensors.items() if 0 not in tensor.shape]

    @cached_property
    def _tensors(self) -> list[StoredTensor]:
        return [self._header.tensors[name] for name in self._names]


def _first_byte(tensor: StoredTensor) -> int:
    return tensor.data_offsets[0]


def _count_zeros(piece: bytes, direction: int = 1) -> int:
    """From its start, or from its end if `direction` is negative."""
    if piece == bytes(len(piece)):  # much faster than stripping
        return len(piece)
    return len(piece) - len(piece.lstrip(b"\0") if direction > 0 else piece.rstrip(b"\0"))

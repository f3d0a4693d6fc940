"""Reads the failures that kernels report, and tells kernels their deadline and who has exited."""

import threading
import time
from collections.abc import Callable
from ctypes import sizeof
from typing import NamedTuple

from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.transport.abi import FaultCode, StatusPage
from vllm_ds4_overlay.transport.segment import Segment, SegmentHandle

_WATCH_SECONDS = 0.1


class AllReduceError(Ds4Error):
    """This rank's results can no longer be trusted. `peer` is the rank at fault, if one is."""

    def __init__(self, message: str, peer: int | None = None) -> None:
        super().__init__(message)
        self.peer = peer


class _Failure(NamedTuple):
    rank: int
    call: int
    fault: FaultCode
    peer: int
    timeout: float

    def __str__(self) -> str:
        return {
            FaultCode.TIMEOUT: f"rank {self.peer} sent nothing to rank {self.rank} for "
            f"{self.timeout:g} s; it is stuck, its link is broken, or "
            f"{Variable.ALLREDUCE_TIMEOUT} is too short",
            FaultCode.PEER_GONE: f"rank {self.peer} has exited or closed; see its log",
            FaultCode.MISMATCH: f"rank {self.peer} and rank {self.rank} differ in size, dtype or "
            "order of calls; all ranks must make the same calls",
            FaultCode.OVERLAP: f"rank {self.rank} ran two calls at once on one channel; replay "
            "graphs that were captured on one stream one after the other",
        }[self.fault]


class HealthMonitor:
    """Holds all ranks' status pages. They stay mapped, so `check` is safe at any time."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self.on_failure: Callable[[AllReduceError], None] | None = None
        self.segment = Segment.create(sizeof(StatusPage))
        self._own = StatusPage.from_address(self.segment.address)
        self._pages = {rank: self._own}
        self._peers: dict[int, Segment] = {}
        self._cause: _Failure | None = None
        self._leaving = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="ds4-all-reduce", daemon=True)

    def attach(self, handles: list[SegmentHandle]) -> None:
        for rank, handle in enumerate(handles):
            if rank != self._rank:
                self._peers[rank] = Segment.attach(handle)
                self._pages[rank] = StatusPage.from_address(self._peers[rank].address)

    def set_timeout(self, seconds: float) -> None:
        self._own.timeout_ns = int(seconds * 1e9)

    @property
    def has_failed(self) -> bool:
        return self._own.failure != 0

    def check(self) -> None:
        if self._own.failure:
            raise self._error(self._rank)

    def check_every_rank(self) -> None:
        """Raises if any rank has failed: its NaN can come here by another collective."""
        for rank, page in self._pages.items():
            if page.failure:
                raise self._error(rank)

    def reset(self) -> None:
        """Clears the failure, once the placement that failed its self-test has been discarded."""
        self._own.failure, self._cause = 0, None

    def watch(self) -> None:
        """Starts a thread that ends any wait for a dead or failed peer before its deadline."""
        self._watcher.start()

    def _watch(self) -> None:
        while not self.has_failed:
            peers = self._peers.items()
            gone = (r for r, peer in peers if peer.creator_has_left() or self._failure_of(r))
            self._own.gone = sum(1 << rank for rank in gone)
            if self._leaving.wait(_WATCH_SECONDS):
                return
        if self.on_failure:
            self.on_failure(self._error(self._rank))

    def stop_watching(self) -> None:
        self._leaving.set()
        if self._watcher.is_alive() and self._watcher is not threading.current_thread():
            self._watcher.join()

    def leave(self, timeout: float) -> bool:
        """Tells the peers that this rank is done. True if all say so within `timeout` seconds."""
        self.segment.leave()
        deadline = time.monotonic() + timeout
        while not (all_left := all(peer.creator_has_left() for peer in self._peers.values())):
            if time.monotonic() >= deadline:
                break
            time.sleep(0.005)
        for peer in self._peers.values():
            peer.leave()
        return all_left

    def _failure_of(self, rank: int) -> _Failure | None:
        page = self._pages[rank]
        if not (word := page.failure):
            return None
        fault = FaultCode(word >> 8 & 0xFF)
        return _Failure(rank, word >> 32, fault, word & 0xFF, page.timeout_ns / 1e9)

    def _error(self, failed_rank: int) -> AllReduceError:
        cause = self._cause = self._cause or self._first_cause(failed_rank)
        message = f"all-reduce call {cause.call} failed on rank {self._rank}: {cause}"
        return AllReduceError(message, cause.peer)

    def _first_cause(self, failed_rank: int) -> _Failure:
        """Follows failures back to the first: a failed rank falls silent, and so fails the next."""
        failure = self._failure_of(failed_rank)
        assert failure is not None
        seen = {failed_rank}
        while (
            failure.fault in (FaultCode.TIMEOUT, FaultCode.PEER_GONE) and failure.peer not in seen
        ):
            earlier = self._failure_of(failure.peer)
            if earlier is None:
                break
            # Two ranks that each waited for the other: the one that gave up first saw the cause.
            if earlier.peer in seen and (
                earlier.fault == FaultCode.PEER_GONE or earlier.call > failure.call
            ):
                break
            seen.add(failure.peer)
            failure = earlier
        return failure

"""Signs of work that the operating system can see. `Report` says what each counter means."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from vllm_ds4_overlay.base.units import MIB
from vllm_ds4_overlay.supervisor.messages import ProcessState

# Above what idle pollers and a repeated log line use, and below any real work.
_BUSY_CORES = 0.05
_BUSY_BYTES = MIB // 4


@dataclass(frozen=True)
class _ProcessUsage:
    parent: int = 0
    cpu: float = 0.0
    children_cpu: float = 0.0  # of those that have exited, such as short compiler runs
    peak_rss: int = 0
    read: int = 0
    written: int = 0


class ActivityMonitor:
    def __init__(self) -> None:
        self.advance = self.load = self.api_load = self.effort = 0
        self._usage: dict[int, _ProcessUsage] = {}
        self._taken = time.monotonic()

    def sample(self, tree: Sequence[psutil.Process], processes: Sequence[ProcessState]) -> None:
        now, earlier, usage = time.monotonic(), self._usage, {}
        for process in tree:
            with contextlib.suppress(psutil.Error):
                usage[process.pid] = _usage(process, earlier.get(process.pid, _ProcessUsage()))
        by_pid = {state.pid: state for state in processes}
        all_cpu = api_cpu = all_bytes = working_cpu = working_bytes = 0.0
        for pid, new in usage.items():
            old = earlier.get(pid, _ProcessUsage())
            cpu, children_cpu = new.cpu - old.cpu, new.children_cpu - old.children_cpu
            # A loop that waits by running `sleep` makes new processes, and that is no growth.
            taken_in = (new.peak_rss - old.peak_rss if pid in earlier else 0) + new.read - old.read
            all_cpu += cpu + children_cpu
            api_cpu += 0 if pid in by_pid else cpu + children_cpu
            all_bytes += taken_in + new.written - old.written
            if state := by_pid.get(pid):
                # A process that beats reports its own moves, which a spinning wait does not make.
                working_cpu += children_cpu + (cpu if state.silent else 0)
                # The engine grows with every request that queues up behind a hang.
                working_bytes += 0 if state.rank is None else taken_in
            elif _descends_from(pid, by_pid, usage):
                working_cpu += cpu + children_cpu
        busy_cpu = _BUSY_CORES * (now - self._taken)
        self.advance += all_bytes >= _BUSY_BYTES
        self.load += all_cpu >= busy_cpu
        self.api_load += api_cpu >= busy_cpu
        self.effort += working_cpu >= busy_cpu or working_bytes >= _BUSY_BYTES
        self._usage, self._taken = usage, now


def _usage(process: psutil.Process, old: _ProcessUsage) -> _ProcessUsage:
    with process.oneshot():
        times, read, written = process.cpu_times(), 0, 0
        with contextlib.suppress(psutil.AccessDenied, AttributeError):  # not every kernel counts
            io = process.io_counters()
            read, written = io.read_bytes, io.write_bytes
        return _ProcessUsage(
            process.ppid(),
            times.user + times.system,
            times.children_user + times.children_system,
            max(old.peak_rss, process.memory_info().rss),
            read,
            written,
        )


def _descends_from(
    pid: int, processes: dict[int, ProcessState], usage: dict[int, _ProcessUsage]
) -> bool:
    while pid in usage and pid not in processes:
        pid = usage[pid].parent
    return pid in processes

"""The processes that one command has started, and their end. Nothing else is ever signalled."""

import contextlib
import json
import os
import signal
import subprocess
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from vllm_ds4_overlay.base import libc
from vllm_ds4_overlay.base.heartbeat import log_death
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.supervisor.background import Writer, attempt
from vllm_ds4_overlay.supervisor.disk import state_folder, store

_POLL_SECONDS = 0.05
_START_TIME_FIELD = 19  # in /proc/PID/stat, counted from the one after the name
KILL_SECONDS = 20.0  # a process in a driver call can outlast SIGKILL
# Python's, torch's, NCCL's, CUDA's and vLLM's own. A model that a user keeps there has none.
_SEGMENTS = ("psm_", "sem.", "torch_", "nccl-", "cuda.shm.", "vllm_", "VLLM_")


class Tree:
    """Starts a command and adopts its orphans. It owns all of this process's descendants."""

    def __init__(self, key: str, argv: Sequence[str], env: Mapping[str, str]) -> None:
        libc.adopt_orphans()
        self._mark = env[Variable.HEARTBEAT]  # unique to this run, and inherited
        self._signalled: set[psutil.Process] = set()
        self._record, self._recorded = _record_path(key), ""
        self._foreign_segments = set(segments())
        self._segments: set[int] = set()
        self.leader = subprocess.Popen(
            argv,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=2,
            start_new_session=True,
            preexec_fn=lambda: libc.signal_when_parent_ends(signal.SIGTERM),
        )
        self._writer = Writer(store)
        self.scan()

    def reap(self) -> int | None:
        """Collects dead orphans. Returns the command's exit status, if it has one."""
        with contextlib.suppress(ChildProcessError):
            while dead := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if dead.si_pid == self.leader.pid and self.leader.returncode is None:
                    self.leader.wait()
                    continue
                os.waitpid(dead.si_pid, 0)
                by_us = any(process.pid == dead.si_pid for process in self._signalled)
                if dead.si_code != os.CLD_EXITED and not by_us:
                    log_death(dead.si_pid, dead.si_status)
        return self.leader.returncode

    def scan(self) -> list[psutil.Process]:
        """Lists the processes, and records them for whoever cleans up if this one is killed."""
        processes = _living(psutil.Process().children(recursive=True))
        if unclaimed := set(segments()) - self._foreign_segments - self._segments:
            self._segments |= unclaimed & mapped_by(p.pid for p in processes)
        identities = sorted((process.pid, started(process.pid)) for process in processes)
        inodes = sorted(self._segments)
        text = json.dumps({"processes": identities, "segments": inodes, "mark": self._mark})
        if processes and (text != self._recorded or self._writer.error):
            self._writer.put(self._record, text)
            self._recorded = text
        return processes

    def end(self, grace: float) -> None:
        """Sends SIGTERM to the command, then to what it leaves; and SIGKILL after `grace`."""
        deadline = time.monotonic() + grace
        _signal(self.scan(), signal.SIGCONT)  # a stopped process would not act on SIGTERM
        while time.monotonic() < deadline and (processes := self.scan()):
            leading = self.reap() is None
            due = {p for p in processes if not leading or p.pid == self.leader.pid}
            _signal(due - self._signalled, signal.SIGTERM)
            self._signalled |= due
            time.sleep(_POLL_SECONDS)
        _signal(self.scan(), signal.SIGSTOP)  # so that no segment appears after the last scan
        deadline = time.monotonic() + KILL_SECONDS
        while (processes := self.scan()) and time.monotonic() < deadline:
            _signal(processes, signal.SIGKILL)
            self._signalled.update(processes)
            time.sleep(_POLL_SECONDS)
        self.reap()
        _remove_segments(self._segments)
        if not processes:
            self._writer.put(self._record, "")
        self._writer.flush()


def kill_leftovers(key: str) -> list[int]:
    """Ends what a killed agent left. Returns the processes that are still there."""
    path = _record_path(key)
    try:
        record = json.loads(attempt(path.read_bytes) or b"")
    except ValueError:
        return []
    found: set[psutil.Process] = set()
    deadline = time.monotonic() + 1
    # The search is repeated, since a process may fork as it is killed.
    while left := _living(found := found | _recorded(record)):
        _signal(left, signal.SIGKILL)
        if time.monotonic() >= deadline:
            break
        time.sleep(_POLL_SECONDS)
    if not left:
        _remove_segments(set(record["segments"]))
        attempt(path.unlink)
    return [process.pid for process in left]


def _recorded(record: Mapping[str, Any]) -> set[psutil.Process]:
    """A record's processes and their descendants, and those too young for it that bear its mark."""
    listed, mark = dict(record["processes"]), record.get("mark")
    found: set[psutil.Process] = set()
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            is_listed = listed.get(pid) is not None and started(pid) == listed[pid]
            if is_listed or (mark and process.environ().get(Variable.HEARTBEAT) == mark):
                found |= {process, *process.children(recursive=True)}
    return found


def _record_path(key: str) -> Path:
    """The file that lists a tree. Its ids and inodes hold only for one boot of one host."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return state_folder() / "processes" / f"{key}.{boot}.json"


def started(pid: int) -> int | None:
    """A process's start time in ticks since boot, which setting the clock does not change.

    Never call `psutil.boot_time()` here. Up to psutil 7.0 it moves the base of later creation
    times, so that after a step of the clock every known process passes for a reused id.
    """
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return int(fields[_START_TIME_FIELD]) if is_alive(psutil.Process(pid)) else None
    except (OSError, IndexError, psutil.Error):
        return None


def is_alive(process: psutil.Process) -> bool:
    try:
        # A process whose main thread has gone shows as a zombie while the others hold its memory.
        zombie = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        return not zombie and process.is_running()
    except psutil.NoSuchProcess:
        return False


def _living(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    return [process for process in processes if is_alive(process)]


def _signal(processes: Iterable[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):  # psutil refuses a pid that has been reused
            process.send_signal(number)


def segments() -> dict[int, Path]:
    """The files in /dev/shm that killed processes leave: vLLM's queues take hundreds of MiB a run.

    They are known by inode, since a semaphore is mapped under a name that it then drops.
    """
    with contextlib.suppress(OSError), os.scandir("/dev/shm") as entries:
        return {e.inode(): Path(e.path) for e in entries if e.name.startswith(_SEGMENTS)}
    return {}


def mapped_by(pids: Iterable[int]) -> set[int]:
    inodes: set[int] = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            lines = Path(f"/proc/{pid}/maps").read_bytes().splitlines()
            inodes.update(int(line.split()[4]) for line in lines if b" /dev/shm/" in line)
    return inodes


def _remove_segments(inodes: set[int]) -> None:
    """Removes these segments, but for any that a living process has mapped."""
    present = segments()
    if left := inodes & present.keys():
        for inode in left - mapped_by(psutil.pids()):
            with contextlib.suppress(OSError):
                present[inode].unlink()

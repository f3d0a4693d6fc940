"""A command in a session of its own, which leaves no process or file behind, even after `kill -9`.

A killed process cannot clean up. So each folder has a watchman: this module, run as a program. It
reads a pipe that only its owner holds open, and cleans up when the kernel closes that pipe.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

import psutil

_DYING_S = 5  # a process that is stuck in the driver may never end


@dataclass(frozen=True)
class Scratch:
    """A temporary folder, in which at most one command is run."""

    folder: Path
    _pipe: int

    @classmethod
    @contextlib.contextmanager
    def open(cls) -> Iterator[Self]:
        with contextlib.ExitStack() as watch, tempfile.TemporaryDirectory(prefix="ds4-") as folder:
            watchman = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
            watch.enter_context(watchman)
            watch.callback(watchman.kill)
            assert watchman.stdin is not None
            yield cls(Path(folder), watchman.stdin.fileno())

    def start(
        self, command: Sequence[str], env: Mapping[str, str], **options: Any
    ) -> subprocess.Popen[bytes]:
        """Starts the command with this folder as its TMPDIR. The options are `Popen`'s."""
        return subprocess.Popen(
            command,
            env={**env, "TMPDIR": str(self.folder)},
            start_new_session=True,
            # The child names itself, so it is known even if we are killed while it starts.
            preexec_fn=lambda: os.write(self._pipe, b"%d" % os.getpid()),
            **options,
        )

    @contextlib.contextmanager
    def run(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        log: IO[bytes],
        cwd: Path | None = None,
    ) -> Iterator[subprocess.Popen[bytes]]:
        """Starts the command, yields at once, and then ends its session."""
        process = self.start(
            command, env, cwd=cwd, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        try:
            yield process
        finally:
            stop_session(process)


def stop_session(process: subprocess.Popen[bytes]) -> None:
    """Ends every process in the session that this one leads."""
    _end(process.pid)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_DYING_S)


def _end(leader: int) -> None:
    """Python's resource tracker goes last: once the others are gone, it frees shared memory."""
    deadline = time.monotonic() + 2 * _DYING_S
    try:
        while (members := _members(leader)) and time.monotonic() < deadline:
            for member in members:
                with contextlib.suppress(psutil.Error):
                    if "resource_tracker" not in " ".join(member.cmdline()):
                        member.kill()
            time.sleep(0.05)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(leader, signal.SIGKILL)


def _members(leader: int) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            if os.getsid(process.pid) == leader and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


if __name__ == "__main__":
    if started := sys.stdin.read():
        _end(int(started))
    shutil.rmtree(sys.argv[1], ignore_errors=True)

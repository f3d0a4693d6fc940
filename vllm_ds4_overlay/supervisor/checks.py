"""Runs a node's checks in a child process, so that the keeper stays small and keeps listening."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from typing import IO

from vllm_ds4_overlay.supervisor.messages import Checks, Report, Stage, describe_exit

_SLOW_SECONDS = 30


class CheckRun:
    def __init__(self, checks: Checks, env: Mapping[str, str]) -> None:
        # Files in memory: unlike pipes they never fill up, and no secret touches a disk.
        self._output, self._errors = _memory_file(), _memory_file()
        with _memory_file() as request:
            request.write(checks.request.encode())
            request.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", checks.module],
                env=os.environ | {"PATH": env["PATH"]},
                stdin=request,
                stdout=self._output,
                stderr=self._errors,
            )
        self._began = time.monotonic()

    @property
    def is_slow(self) -> bool:
        return time.monotonic() - self._began > _SLOW_SECONDS

    def verdict(self) -> Report | None:
        """None while they run. It is given once."""
        if (status := self._process.poll()) is None:
            return None
        output, errors = _contents(self._output), _contents(self._errors)
        if status:
            said = errors.rpartition("\n")[2]
            detail = f"{describe_exit('the check of this node', status)}: {said}"
            return Report(Stage.WAITING, detail, misconfigured=status > 0)
        found = json.loads(output.rpartition("\n")[2])
        if found["failures"]:
            return Report(Stage.WAITING, "; ".join(found["failures"]), misconfigured=True)
        return Report(Stage.PREPARED, warnings=tuple(found["warnings"]))

    def cancel(self) -> None:
        self._process.kill()


def _memory_file() -> IO[bytes]:
    return os.fdopen(os.memfd_create("vllm-ds4-checks"), "w+b")


def _contents(file: IO[bytes]) -> str:
    with file:
        file.seek(0)
        return file.read().decode(errors="replace").strip()

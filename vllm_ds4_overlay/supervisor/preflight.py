"""What an agent checks on its node before anything is launched."""

import errno
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import IO

from vllm_ds4_overlay.base import libc
from vllm_ds4_overlay.base.heartbeat import describe_exit
from vllm_ds4_overlay.launch.agreement import node_facts
from vllm_ds4_overlay.supervisor.messages import Checks, Job, Report, Stage
from vllm_ds4_overlay.supervisor.tree import kill_leftovers

_CONNECT_SECONDS = 1.0
_RECHECK_SECONDS = 10.0
_SLOW_SECONDS = 30


class Preflight:
    """Checks a node. `poll` is repeated until it says PREPARED, since a fault may be put right."""

    def __init__(self, job: Job, env: Mapping[str, str]) -> None:
        self._job, self._env = job, env
        self._swept = False
        self._run: CheckRun | None = None
        self._verdict, self._check_at = Report(Stage.WAITING), time.monotonic()

    def poll(self) -> Report:
        if not self._swept and (left := kill_leftovers(self._job.key)):
            return Report(Stage.WAITING, f"process {left[0]} of an earlier run has not died yet")
        self._swept = True
        report = _obstacle(self._job, self._env) or self._checked()
        if report.stage is Stage.PREPARED and self._job.checkpoint:
            return replace(report, facts=node_facts(self._env, self._job.checkpoint))
        return report

    def cancel(self) -> None:
        if self._run:
            self._run.cancel()

    def _checked(self) -> Report:
        if self._job.checks is None:
            return Report(Stage.PREPARED)
        if self._run is None:
            if time.monotonic() >= self._check_at:
                self._run = CheckRun(self._job.checks, self._env)
        elif verdict := self._run.verdict():
            self._run, self._verdict = None, verdict
            self._check_at = time.monotonic() + _RECHECK_SECONDS
        elif self._run.is_slow:
            return Report(Stage.WAITING, "its checks have not ended; a disk or a GPU may be hung")
        return self._verdict


def _obstacle(job: Job, env: Mapping[str, str]) -> Report | None:
    if shutil.which(job.argv[0], path=env.get("PATH")) is None:
        detail = f"{job.argv[0]!r} is not a program that can be run; check its name and PATH"
        return Report(Stage.WAITING, detail, misconfigured=True)
    if job.address and not _has_address(job.address):
        return Report(Stage.WAITING, f"no interface has the address {job.address}")
    # A refusal is the expected answer: it comes from the head, which is not listening yet.
    if job.rendezvous and (error := _connect(job.rendezvous)) and error.errno != errno.ECONNREFUSED:
        host, port = job.rendezvous
        return Report(Stage.WAITING, f"cannot reach the head at {host} port {port}: {error}")
    # Another server's answers would pass for ours.
    if job.api and not _connect(job.api):
        detail = f"something else is listening on port {job.api[1]}; stop it, or use another port"
        return Report(Stage.WAITING, detail, misconfigured=True)
    return None


def _has_address(address: str) -> bool:
    try:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        socket.create_server((address, 0), family=family).close()
    except OSError:
        return False
    return True


def _connect(address: tuple[str, int]) -> OSError | None:
    try:
        socket.create_connection(address, _CONNECT_SECONDS).close()
    except OSError as error:
        return error
    return None


class CheckRun:
    """Runs the checks in a child process, so that the agent stays small and keeps listening."""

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
        """The result of the checks, which is given once; None while they run."""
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
    return os.fdopen(libc.memory_file("vllm-ds4-checks"), "w+b")


def _contents(file: IO[bytes]) -> str:
    with file:
        file.seek(0)
        return file.read().decode(errors="replace").strip()

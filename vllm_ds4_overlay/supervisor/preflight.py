"""What an agent checks on its node before anything is launched."""

import errno
import os
import shutil
import socket
import time
from collections.abc import Mapping
from dataclasses import replace

from vllm_ds4_overlay.base.child import Child
from vllm_ds4_overlay.base.heartbeat import describe_exit
from vllm_ds4_overlay.launch.agreement import node_facts
from vllm_ds4_overlay.supervisor.messages import Job, Report, Stage
from vllm_ds4_overlay.supervisor.tree import kill_leftovers

_CONNECT_SECONDS = 1.0
_RECHECK_SECONDS = 10.0
_SLOW_SECONDS = 30


class Preflight:
    """Checks a node. `poll` is repeated until it says PREPARED, since a fault may be put right."""

    def __init__(self, job: Job, env: Mapping[str, str]) -> None:
        self._job, self._env = job, env
        self._swept = False
        self._child: Child | None = None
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
        if self._child:
            self._child.process.kill()

    def _checked(self) -> Report:
        """Runs the checks in a child process, so that the agent stays small and keeps listening."""
        if (checks := self._job.checks) is None:
            return Report(Stage.PREPARED)
        now = time.monotonic()
        if self._child is None:
            if now >= self._check_at:
                env = os.environ | {"PATH": self._env["PATH"]}
                self._child, self._check_at = Child(["-m", checks.module], env, checks.request), now
        elif self._child.process.poll() is not None:
            self._verdict = _verdict(self._child)
            self._child, self._check_at = None, now + _RECHECK_SECONDS
        elif now - self._check_at > _SLOW_SECONDS:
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


def _verdict(child: Child) -> Report:
    outcome = child.outcome()
    if status := child.process.returncode:
        detail = f"{describe_exit('the check of this node', status)}: {outcome.fault}"
        return Report(Stage.WAITING, detail, misconfigured=status > 0)
    [found] = outcome.results
    if found["fail"]:
        return Report(Stage.WAITING, "; ".join(found["fail"]), misconfigured=True)
    return Report(Stage.PREPARED, warnings=tuple(found["warn"]))

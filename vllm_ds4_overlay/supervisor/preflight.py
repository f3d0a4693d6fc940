"""What a keeper checks on its node before anything is launched."""

import errno
import json
import shutil
import socket
import time
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from vllm_ds4_overlay.launch.agreement import must_match
from vllm_ds4_overlay.supervisor.checks import CheckRun
from vllm_ds4_overlay.supervisor.messages import Job, Report, Stage
from vllm_ds4_overlay.supervisor.tree import sweep

_PACKAGES = (
    *("vllm", "vllm-ds4-overlay", "torch", "triton", "flashinfer-python"),
    *("nvidia-nccl-cu12", "nvidia-nccl-cu13"),
)
_CONNECT_SECONDS = 1.0
_RECHECK_SECONDS = 10.0


class Preflight:
    """`look` is called until it says PREPARED, since whatever is wrong may yet be put right."""

    def __init__(self, job: Job, env: Mapping[str, str]) -> None:
        self._job, self._env = job, env
        self._swept = False
        self._run: CheckRun | None = None
        self._verdict, self._check_at = Report(Stage.WAITING), time.monotonic()

    def look(self) -> Report:
        if not self._swept and (left := sweep(self._job.key)):
            return Report(Stage.WAITING, f"process {left[0]} of an earlier run has not died yet")
        self._swept = True
        report = _obstacle(self._job, self._env) or self._checked()
        if report.stage is Stage.PREPARED and self._job.compared:
            return replace(report, facts=_facts(self._job, self._env))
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


def _facts(job: Job, env: Mapping[str, str]) -> dict[str, str]:
    from importlib import metadata  # a keeper on a single node does without its megabytes

    facts = {name: value for name, value in env.items() if value and must_match(name)}
    for package in _PACKAGES:
        found = next(iter(metadata.distributions(name=package)), None)
        facts[package] = found.version if found else "not installed"
    if list(job.argv[:2]) == ["vllm", "serve"]:
        facts["the model's config.json"] = _config_digest(Path(job.argv[2]))
    return facts


def _config_digest(model: Path) -> str:
    try:
        config = json.loads((model / "config.json").read_bytes())
    except OSError:
        return "not in a local folder"
    except ValueError:
        return "not valid JSON"
    return f"{zlib.crc32(json.dumps(config, sort_keys=True).encode()):08x}"

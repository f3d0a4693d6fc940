"""A rehearsal, from a profile to a report."""

import contextlib
import signal
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TextIO

import httpx

from vllm_ds4_overlay.base.errors import BadInputError, Ds4Error
from vllm_ds4_overlay.base.session import Scratch
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.hardware.cards import Card
from vllm_ds4_overlay.lab.local_server import LocalServer
from vllm_ds4_overlay.lab.rehearsal import build
from vllm_ds4_overlay.lab.rehearsal.checkpoint import write_stand_in
from vllm_ds4_overlay.lab.rehearsal.commands import commands, on_this_host
from vllm_ds4_overlay.lab.rehearsal.deep_gemm import Compiler
from vllm_ds4_overlay.lab.rehearsal.journal import Journal
from vllm_ds4_overlay.lab.rehearsal.report import RehearsalReport
from vllm_ds4_overlay.lab.rehearsal.requests import send_requests
from vllm_ds4_overlay.launch.deployment import Deployment
from vllm_ds4_overlay.launch.first_error import first_error

_POLL_S = 0.25
_QUIET_S = 20  # between two lines of progress in one phase
_SIGNALS = {int(number): number.name for number in signal.Signals}
_OUT_OF_RAM = "the kernel sends that signal when the host or the container runs out of RAM"


def rehearse(
    deployment: Deployment,
    card: Card,
    progress: Callable[[str], None],
    *,
    layers: int | None = None,
    all_kernels: bool = False,
    log_path: Path | None = None,
) -> RehearsalReport:
    if deployment.simulated:
        raise BadInputError("DS4_SIM replaces the CUDA code that a rehearsal runs; add DS4_SIM=")
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(Scratch.open()).folder
        write_stand_in(scratch / "model", deployment, layers)
        deployment = on_this_host(deployment, card, scratch / "model")
        log = stack.enter_context(_open_log(log_path)) if log_path else None
        progress("Preparing the null GPU")
        nodes, journal = commands(deployment, card), Journal(scratch / "journal")
        journal.add("phase", text="Starting vLLM")
        nvcc, compiled = build.cuda_home() / "bin/nvcc", build.cache_folder() / "deep-gemm"
        compiler = stack.enter_context(
            Compiler.start(nvcc, scratch / "deep-gemm", compiled, journal)
        )
        env: dict[str, str] = {
            Variable.NULL_GPU_JOURNAL: str(journal.path),
            Variable.NULL_GPU_ALL_KERNELS: "1" * all_kernels,
        }
        env |= compiler.environment
        pool = stack.enter_context(ThreadPoolExecutor(1))  # outlives the servers, which end its job
        servers = [
            stack.enter_context(LocalServer.start(node.argv, node.env | env, deployment.here.port))
            for node in nodes
        ]
        if log:
            stack.callback(lambda: log.writelines(server.log() for server in servers))
        watcher = _Watcher(journal, servers, compiler, progress)
        with contextlib.suppress(_EndedError):
            watcher.wait_for(servers[0].is_ready)
            journal.add("phase", text="Running prefill and decode steps")
            requests = pool.submit(send_requests, servers[0].client, deployment.here.max_num_seqs)
            watcher.wait_for(requests.done)
            try:
                requests.result()
            except (Ds4Error, httpx.HTTPError) as failure:
                return watcher.report(str(failure) or repr(failure))
            watcher.wait_for(lambda: compiler.poll(least=1))
            return watcher.report(None)
        return watcher.report(compiler.error or "vLLM ended with no error; --log keeps its log")


def _open_log(path: Path) -> TextIO:
    try:
        return path.open("w", encoding="utf-8")
    except OSError as error:
        raise BadInputError(f"--log cannot write {path}: {error.strerror}") from None


class _EndedError(Exception):
    """The launch has failed."""


class _Watcher:
    def __init__(
        self,
        journal: Journal,
        servers: Sequence[LocalServer],
        compiler: Compiler,
        progress: Callable[[str], None],
    ) -> None:
        self._journal, self._servers, self._compiler = journal, servers, compiler
        self._progress, self._shown, self._shown_at = progress, 0, time.monotonic()

    def wait_for(self, condition: Callable[[], bool]) -> None:
        while not self._has_ended():
            self._compiler.poll()
            self._show_progress()
            if condition():
                return
            time.sleep(_POLL_S)
        self._show_progress()
        raise _EndedError

    def report(self, failure: str | None) -> RehearsalReport:
        """A signal comes before an error in the log, and that before `failure`."""
        log = "\n".join(server.log() for server in self._servers)
        error, cause = (failure and first_error(log)) or (failure, None)
        if killed := self._killed():
            name, number = killed
            logged = f"the log's first error is {error}" if error != failure else None
            cause = _OUT_OF_RAM if number == signal.SIGKILL else logged
            error = f"{name} was killed by signal {number} ({_SIGNALS.get(number, 'unnamed')})"
        return RehearsalReport.of(self._journal, log, error, cause)

    def _killed(self) -> tuple[str, int] | None:
        """The first process that a signal ended, and that signal."""
        ends = [(end["name"], end["status"]) for end in self._journal.events("ended")]
        ends += [("vLLM", server.process.poll() or 0) for server in self._servers]
        return next(((name, -status) for name, status in ends if status < 0), None)

    def _has_ended(self) -> bool:
        """vLLM only logs what a rank other than the first raises, and the others then wait."""
        exited = any(server.process.poll() is not None for server in self._servers)
        failed = self._compiler.error or self._journal.events("failed") or self._killed()
        return exited or bool(failed)

    def _show_progress(self) -> None:
        phases = list(dict.fromkeys(self._journal.texts("phase")))
        lines = phases[self._shown :]
        if not lines and time.monotonic() - self._shown_at > _QUIET_S:
            lines = [f"  {len(self._journal.events('compiled'))} kernels compiled so far"]
        for line in lines:
            self._progress(line)
            self._shown, self._shown_at = len(phases), time.monotonic()

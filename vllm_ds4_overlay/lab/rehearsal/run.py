"""A rehearsal, from a profile to a report."""

import contextlib
import signal
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

import httpx

from vllm_ds4_overlay.base.errors import BadInputError, Ds4Error
from vllm_ds4_overlay.base.session import Scratch
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.hardware.cards import Card
from vllm_ds4_overlay.lab.local_server import LocalServer
from vllm_ds4_overlay.lab.rehearsal import build, commands
from vllm_ds4_overlay.lab.rehearsal.deep_gemm import Compiler
from vllm_ds4_overlay.lab.rehearsal.journal import Journal
from vllm_ds4_overlay.lab.rehearsal.report import RehearsalReport
from vllm_ds4_overlay.launch.deployment import Deployment
from vllm_ds4_overlay.launch.first_error import first_error

_NEW_TOKENS = 6
_MOST_STREAMS = 64
_LONG_PROMPT = 28_000  # several chunks, of which the last are long enough to split the indexer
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
        commands.write_stand_in(scratch / "model", deployment, layers)
        deployment = commands.on_this_host(deployment, card, scratch / "model")
        log = stack.enter_context(_open_log(log_path)) if log_path else None
        progress("Preparing the null GPU")
        nodes, journal = commands.commands(deployment, card), Journal(scratch / "journal")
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
        starts = (LocalServer.start(n.argv, {**n.env, **env}, deployment.here.port) for n in nodes)
        servers = [stack.enter_context(start) for start in starts]
        if log:
            stack.callback(lambda: log.writelines(server.log() for server in servers))
        watcher = _Watcher(journal, servers, compiler, progress)
        if watcher.wait_for(servers[0].is_ready):
            journal.add("phase", text="Running prefill and decode steps")
            requests = pool.submit(_send_requests, servers[0].client, deployment.here.max_num_seqs)
            if watcher.wait_for(requests.done):
                try:
                    requests.result()
                except (Ds4Error, httpx.HTTPError) as failure:
                    return watcher.report(str(failure) or repr(failure))
                if watcher.wait_for(lambda: compiler.poll(least=1)):
                    return watcher.report(None)
        return watcher.report(compiler.error or "vLLM ended with no error; --log keeps its log")


def _send_requests(client: httpx.Client, max_num_seqs: int | None) -> None:
    """A short request and a long one that sample, and then a full batch of greedy ones."""
    model = client.get("/v1/models").raise_for_status().json()["data"][0]

    def complete(length: int, streams: int = 1, **sampling: float) -> None:
        tokens, ids = range(min(length, model["max_model_len"] - _NEW_TOKENS)), commands.VOCABULARY
        prompts = [[(stream + 7 * n) % ids for n in tokens] for stream in range(streams)]
        request = {"model": model["id"], "prompt": prompts, "max_tokens": _NEW_TOKENS, **sampling}
        reply = client.post("/v1/completions", json=request | {"ignore_eos": True}, timeout=None)
        if not reply.is_success:
            raise Ds4Error(f"a request failed: {reply.text}")

    complete(12)
    complete(_LONG_PROMPT, top_p=0.95)
    complete(5, min(max_num_seqs or _MOST_STREAMS, _MOST_STREAMS), temperature=0)


def _open_log(path: Path) -> TextIO:
    try:
        return path.open("w", encoding="utf-8")
    except OSError as error:
        raise BadInputError(f"--log cannot write {path}: {error.strerror}") from None


@dataclass
class _Watcher:
    journal: Journal
    servers: Sequence[LocalServer]
    compiler: Compiler
    progress: Callable[[str], None]
    _shown: int = 0
    _shown_at: float = field(default_factory=time.monotonic)

    def wait_for(self, condition: Callable[[], bool]) -> bool:
        """It is False if the launch has failed first."""
        while not self._has_ended():
            self.compiler.poll()
            self._show_progress()
            if condition():
                return True
            time.sleep(_POLL_S)
        self._show_progress()
        return False

    def report(self, failure: str | None) -> RehearsalReport:
        """A signal comes before an error in the log, and that before `failure`."""
        log = "\n".join(server.log() for server in self.servers)
        error, cause = (failure and first_error(log)) or (failure, None)
        if killed := self._killed():
            name, number = killed
            logged = f"the log's first error is {error}" if error != failure else None
            cause = _OUT_OF_RAM if number == signal.SIGKILL else logged
            error = f"{name} was killed by signal {number} ({_SIGNALS.get(number, 'unnamed')})"
        return RehearsalReport.of(self.journal, log, error, cause)

    def _killed(self) -> tuple[str, int] | None:
        """The first process that a signal ended, and that signal."""
        ends = [(end["name"], end["status"]) for end in self.journal.events("ended")]
        ends += [("vLLM", server.process.poll() or 0) for server in self.servers]
        return next(((name, -status) for name, status in ends if status < 0), None)

    def _has_ended(self) -> bool:
        """vLLM only logs what a rank other than the first raises, and the others then wait."""
        exited = any(server.process.poll() is not None for server in self.servers)
        failed = self.compiler.error or self.journal.events("failed") or self._killed()
        return exited or bool(failed)

    def _show_progress(self) -> None:
        phases = list(dict.fromkeys(self.journal.texts("phase")))
        lines = phases[self._shown :]
        if not lines and time.monotonic() - self._shown_at > _QUIET_S:
            lines = [f"  {len(self.journal.events('compiled'))} kernels compiled so far"]
        for line in lines:
            self.progress(line)
            self._shown, self._shown_at = len(phases), time.monotonic()

"""A rehearsal, from a profile to a report."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from vllm_ds4_overlay.errors import BadInputError, Ds4Error
from vllm_ds4_overlay.hardware.cards import Card
from vllm_ds4_overlay.launch.first_error import first_error
from vllm_ds4_overlay.launch.local import LocalServer
from vllm_ds4_overlay.launch.serving import Serving
from vllm_ds4_overlay.rehearsal import journal as journals
from vllm_ds4_overlay.rehearsal.checkpoint import VOCABULARY, write_stand_in
from vllm_ds4_overlay.rehearsal.commands import MODEL_NAME, commands, on_this_host
from vllm_ds4_overlay.rehearsal.journal import Journal
from vllm_ds4_overlay.rehearsal.report import Report

_POLL_S = 0.25
_QUIET_S = 20  # between two lines of progress in one phase
_NEW_TOKENS = 6
_MOST_STREAMS = 64
_LONG_PROMPT = 20_000  # several chunks at the usual batch sizes


def rehearse(
    serving: Serving,
    card: Card,
    layers: int | None,
    progress: Callable[[str], None],
    log_path: Path | None = None,
) -> Report:
    if serving.simulated:
        raise BadInputError("DS4_SIM replaces the CUDA code that a rehearsal runs; add DS4_SIM=")
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ds4-")))
        write_stand_in(scratch / "model", serving, layers)
        serving = on_this_host(serving, card, scratch / "model")
        log = stack.enter_context(log_path.open("w")) if log_path else None
        progress("Preparing the null GPU")
        journal = Journal(scratch / "journal")
        journal.add("phase", text="Starting vLLM")
        shared = {journals.VARIABLE: str(journal.path)}
        pool = stack.enter_context(ThreadPoolExecutor(1))  # outlives the servers, which end its job
        servers = [
            stack.enter_context(LocalServer.start(node.argv, node.env | shared, serving.here.port))
            for node in commands(serving, card)
        ]
        if log:
            stack.callback(lambda: log.writelines(server.log() for server in servers))
        watcher, failure = _Watcher(journal, servers, progress), None
        if watcher.wait_for(servers[0].is_ready):
            journal.add("phase", text="Running prefill and decode steps")
            requests = pool.submit(_send_requests, servers[0].client, serving.here.max_num_seqs)
            if watcher.wait_for(requests.done):
                failure = requests.exception()
        text = "\n".join(server.log() for server in servers)
        if not failure and not watcher.has_ended():
            return Report.of(journal, text, None, None)
        last = str(failure or (text.strip().splitlines() or ["vLLM printed nothing"])[-1])
        return Report.of(journal, text, *(first_error(text) or (last, None)))


class _Watcher:
    def __init__(
        self, journal: Journal, servers: Sequence[LocalServer], progress: Callable[[str], None]
    ) -> None:
        self._journal, self._servers, self._progress = journal, servers, progress
        self._shown, self._shown_at = 0, time.monotonic()

    def has_ended(self) -> bool:
        """vLLM only logs what a rank other than the first raises, and the others then wait."""
        exited = any(server.process.poll() is not None for server in self._servers)
        return exited or bool(self._journal.events("failed"))

    def wait_for(self, condition: Callable[[], bool]) -> bool:
        """False if the launch ended first."""
        while not self.has_ended():
            self._show_progress()
            if condition():
                return True
            time.sleep(_POLL_S)
        time.sleep(4 * _POLL_S)  # the log gets the error after the journal
        return False

    def _show_progress(self) -> None:
        phases = list(dict.fromkeys(self._journal.texts("phase")))
        lines = phases[self._shown :]
        if not lines and time.monotonic() - self._shown_at > _QUIET_S:
            lines = [f"  {len(self._journal.events('compiled'))} kernels compiled so far"]
        for line in lines:
            self._progress(line)
            self._shown, self._shown_at = len(phases), time.monotonic()


def _send_requests(client: httpx.Client, max_num_seqs: int | None) -> None:
    """A short request and a long one with the default sampling, and then a full batch."""

    def complete(lengths: Sequence[int], **sampling: float) -> None:
        prompts = [
            [(n + 7 * i) % VOCABULARY for i in range(size)] for n, size in enumerate(lengths)
        ]
        request = {"model": MODEL_NAME, "prompt": prompts, "max_tokens": _NEW_TOKENS, **sampling}
        reply = client.post("/v1/completions", json=request | {"ignore_eos": True}, timeout=None)
        if not reply.is_success:
            raise Ds4Error(f"a request failed: {reply.text}")

    longest = client.get("/v1/models").json()["data"][0]["max_model_len"] - _NEW_TOKENS
    streams = min(max_num_seqs or _MOST_STREAMS, _MOST_STREAMS)
    complete([min(12, longest)])
    complete([min(_LONG_PROMPT, longest)], top_p=0.95)
    complete([min(5, longest)] * streams, temperature=0, max_tokens=_NEW_TOKENS)

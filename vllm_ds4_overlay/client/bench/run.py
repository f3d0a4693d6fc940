"""What every protocol shares: readiness, settling, watching the server, and saving as it goes."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import uvloop

from vllm_ds4_overlay.base.secrets import redact_object
from vllm_ds4_overlay.client import metrics, records
from vllm_ds4_overlay.client.bench import outliers
from vllm_ds4_overlay.client.bench.host import LocalGpus, runs_here
from vllm_ds4_overlay.client.bench.rates import hidden_tokens
from vllm_ds4_overlay.client.bench.result import Kind, Rejection, Result, Sample
from vllm_ds4_overlay.client.bench.server_log import ServerLog
from vllm_ds4_overlay.client.bench.tables import sample_line
from vllm_ds4_overlay.client.display import Progress
from vllm_ds4_overlay.client.endpoint import SLOWEST_PREFILL_TOK_S, Endpoint, Messages, StalledError
from vllm_ds4_overlay.client.reply import Reply, RequestError

SAMPLING = {"temperature": 1.0, "top_p": 0.95, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
_CACHE_FACTS = ("kv_cache_size_tokens", "cache_dtype", "enable_prefix_caching")
_WARMUP_PATIENCE = 10  # kernels may compile then
SLOWER = 3  # how many times as long a prefill may take as one like it did


def _failed(error: RequestError) -> Rejection:
    advice = "; if that is usual, raise --stall" * isinstance(error, StalledError)
    return Rejection(rule="failed", reason=f"{error}{advice}")


@dataclass
class Run:
    result: Result
    endpoint: Endpoint
    output: Path
    settle_s: float
    stall_s: float
    progress: Progress
    log: ServerLog | None
    first: metrics.Snapshot
    host: LocalGpus | None
    samples: list[Sample] = field(default_factory=list)
    references: list[Sample] = field(default_factory=list)
    planned: int | None = None  # the number of samples, once the warm-up is over
    _began: float = field(default_factory=time.monotonic)
    _warmup_began: float | None = None
    _restart: Rejection | None = None
    _warm_prefills: list[tuple[int, float]] = field(default_factory=list)  # tokens and seconds
    _to_recount: list[tuple[Sample, Reply]] = field(default_factory=list)

    @contextlib.asynccontextmanager
    async def sample(self, context: int, concurrency: int = 1) -> AsyncIterator[Sample]:
        """Takes a sample, which the body fills in. A failure ends only a warm-up."""
        if self._warmup_began is None:
            await self._settle(self._youth_s(), "since the server has only just started")
            self._warmup_began = time.monotonic()
        began, energy = time.monotonic(), self.host.energy_j() if self.host else []
        sample = Sample(context=context, concurrency=concurrency, at_s=began - self._began)
        self.progress.now(f"{self.step} context {context:,}")
        try:
            yield sample
        except RequestError as error:
            sample.rejected.append(_failed(error))
        if self.host and energy and (after := self.host.energy_j()):
            seconds = time.monotonic() - began
            sample.gpu_power_w = [(b - a) / seconds for a, b in zip(energy, after, strict=True)]
        step = self.step
        if self.planned is None:
            self.result.warmup.append(sample)
        else:
            sample.rejected += await self._trouble()
            self.samples.append(sample)
        self.progress.say(f"{step} {sample_line(sample)}")
        self.save()
        if self.planned is None and (failed := [r for r in sample.rejected if r.rule == "failed"]):
            raise RequestError(f"in the warm-up, {failed[0].reason}")

    async def chat(self, messages: Messages, prompt_tokens: int, **fields: Any) -> Reply:
        """Sends a request that has the server to itself, and gives it up if it stalls."""
        prefill_s = self._longest_prefill_s(prompt_tokens)
        reply = await self.endpoint.chat_unless_silent(
            messages, self.patience_s, prefill_s, **fields
        )
        if self.planned is None and reply.ttft_s:
            self._warm_prefills.append((reply.prompt_tokens, reply.ttft_s))
        return reply

    async def timed(self, sample: Sample, messages: Messages, **fields: Any) -> Reply:
        """Sends a sample's one request, and notes what the server says of it."""
        before = await metrics.read(self.endpoint)
        history = len(messages) // 2 * fields["max_tokens"]
        reply = await self.chat(messages, sample.context + history, **fields)
        if reply.completion_tokens > 1:
            self.keep_for_recount(sample, reply)
        after = await metrics.read(self.endpoint)
        sample.prompt_tokens, sample.completion_tokens = (
            reply.prompt_tokens,
            reply.completion_tokens,
        )
        sample.events, sample.ttft_s = len(reply.times), reply.ttft_s
        sample.cached_tokens = reply.cached_tokens
        if reply.cached_tokens is None:
            sample.cached_tokens = after.cache_hits_since(before)
        sample.draft_acceptance = after.acceptance_since(before)
        if (after.generated or 0) - (before.generated or 0) > 2 * reply.completion_tokens + 8:
            sample.notes.append("The server also worked for another client.")
        return reply

    @property
    def patience_s(self) -> float:
        """How long a stream may be silent, apart from its prefill."""
        return self.stall_s * (_WARMUP_PATIENCE if self.planned is None else 1)

    def _longest_prefill_s(self, tokens: int) -> float:
        """Judges by the warm-up's longest prompt. At worst, the time grows with the square."""
        if self.planned is None or not self._warm_prefills:
            return tokens / SLOWEST_PREFILL_TOK_S
        length, seconds = max(self._warm_prefills)
        ratio = max(1, tokens / max(length, outliers.SATURATING_TOKENS))
        return SLOWER * seconds * ratio**2

    def keep_for_recount(self, sample: Sample, reply: Reply) -> None:
        if self.planned is not None and not reply.counts_as_it_goes:
            self._to_recount.append((sample, reply))

    async def recount(self) -> None:
        """Comes last, since counting may take a chat, which would disturb the server's cache."""
        for sample, reply in self._to_recount:
            if not sample.rejected and (hidden := await hidden_tokens(self.endpoint, reply)):
                counted = f"about {hidden:,} of {reply.completion_tokens:,} counted tokens"
                sample.reject("method", f"{counted} were never sent; does it hide its reasoning?")

    @property
    def step(self) -> str:
        return "[warm-up]" if self.planned is None else f"[{len(self.samples) + 1}/{self.planned}]"

    async def begin_measuring(self, planned: int) -> None:
        """Ends the warm-up, and rests for no longer than it took, so that clocks recover."""
        worked_s = time.monotonic() - (self._warmup_began or time.monotonic())
        await self._settle(min(self.settle_s, worked_s), "after the warm-up")
        if self.log:  # compilation until now was the warm-up's purpose
            restarts = [found for found in self.log.trouble() if found.rule == "restarted"]
            self._restart = next(iter(restarts), None)
        self.planned = planned

    def _youth_s(self) -> float:
        started = self.first.engine_started
        if self.endpoint.was_starting:
            return self.settle_s
        return self.settle_s - max(0, time.time() - started) if started else 0

    async def _settle(self, seconds: float, why: str) -> None:
        if seconds >= 1:
            self.progress.say(f"Settling for {seconds:.0f} s {why}")
            self.progress.now("Settling")
        await asyncio.sleep(max(0, seconds))

    async def _trouble(self) -> list[Rejection]:
        """Finds compilations and restarts. A restart undoes the warm-up for all later samples."""
        found = self.log.trouble() if self.log else []
        now = await metrics.read(self.endpoint)
        if now.restarted_since(self.first):
            found.append(Rejection(rule="restarted", reason="the metrics began again"))
        elif now != metrics.Snapshot():
            self.first = now
        elif self.first != now:
            found.append(Rejection(rule="failed", reason="/metrics no longer answers"))
        self._restart = self._restart or next((r for r in found if r.rule == "restarted"), None)
        others = [rejection for rejection in found if rejection.rule != "restarted"]
        return [self._restart, *others] if self._restart else others

    def save(self) -> None:
        self.result.cells = outliers.checked_cells(self.result.kind, self.samples, self.references)
        if self.endpoint.refused:
            self.result.settings["refused_by_server"] = sorted(self.endpoint.refused)
        records.write(self.output, self.result.as_json())

    async def describe_server(self, labels: dict[str, str]) -> None:
        endpoint, cache = self.endpoint, self.first.cache_config
        facts = {
            "url": endpoint.url,
            "model": endpoint.model,
            "max_model_len": endpoint.max_model_len,
            "version": await endpoint.optional("/version", "version"),
            **{name: cache.get(name) for name in _CACHE_FACTS},
            **(self.log.facts() if self.log else {}),
            "profile": endpoint.profile,
            "host": self.host and self.host.facts(),
            "labels": labels or None,
        }
        known = {name: value for name, value in facts.items() if value is not None}
        self.result.server = redact_object(known, endpoint.secrets)
        notes = {
            "No --server-log, so late compilation would go unnoticed.": not self.log,
            "No metrics, so the queue, the draft and a restart between requests are unseen.": (
                self.first == metrics.Snapshot()
            ),
            "No GPU facts: the server's process was not found on this host.": not self.host,
            "NVML shows no GPU on the server's host.": self.host and not self.host.gpus,
            "The server runs on a CPU. These are not GPU figures.": facts.get("device") == "cpu",
        }
        self.result.notes += [note for note, applies in notes.items() if applies]


Protocol = Callable[[Run], Awaitable[None]]


def measure(
    kind: Kind,
    protocol: Protocol,
    endpoint: Endpoint,
    output: Path,
    settle_s: float,
    stall_s: float,
    server_log: Path | None,
    labels: dict[str, str],
) -> tuple[Result, bool]:
    """Returns the result, and whether Ctrl-C cut it short. It is on disk after every sample."""
    log = ServerLog(server_log, endpoint.secrets) if server_log else None
    settings: dict[str, Any] = {"client": f"vllm-ds4 {version('vllm-ds4-overlay')}"}
    extra_body = redact_object(endpoint.extra_body, endpoint.secrets)
    settings |= {"settle_s": settle_s, "extra_body": extra_body}
    started = datetime.now(UTC).isoformat(timespec="seconds")
    result = Result(kind=kind, started=started, settings=settings)

    async def main(progress: Progress) -> None:
        await endpoint.wait_until_ready(progress)
        first = await metrics.read(endpoint)
        host = LocalGpus.this() if runs_here(first.process_started) else None
        run = Run(result, endpoint, output, settle_s, stall_s, progress, log, first, host)
        await run.describe_server(labels)
        try:
            await protocol(run)
            await run.recount()
            result.complete = len(run.samples) == run.planned
        except RequestError as error:
            result.rejected.append(_failed(error))
        run.save()

    try:
        with records.claimed(output), Progress.shown() as progress:
            uvloop.run(main(progress))
    except KeyboardInterrupt:
        return result, True
    return result, False

"""Sustained decode over a matrix of contexts and concurrencies."""

import asyncio
import random
import resource
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.client import metrics, prompts
from vllm_ds4_overlay.client.bench import rates
from vllm_ds4_overlay.client.bench.kinds.load import Load, sustained
from vllm_ds4_overlay.client.bench.result import Sample
from vllm_ds4_overlay.client.bench.run import SAMPLING, Run
from vllm_ds4_overlay.client.endpoint import user

_CONTEXTS = (0, 8 << 10, 32 << 10)
_MAX_TOKENS = 2048
_POLL_S = 0.5
_FULL_FOR_S = 2.0  # a queue that stands this long, with nothing in prefill, will not clear
_DRAIN_S = 30
_BUSIEST_CLIENT = 0.9
_OTHER_FILES = 64


@dataclass(frozen=True)
class Matrix:
    contexts: Sequence[int] | None
    concurrency: Sequence[int]
    unique_percent: float
    window_s: float
    warmup_s: float
    load_timeout_s: float
    repeats: int
    max_tokens: int | None
    temperature: float
    seed: int


async def decode(run: Run, matrix: Matrix) -> None:
    _allow_sockets(max(matrix.concurrency))
    endpoint = run.endpoint
    contexts = matrix.contexts or prompts.fitting(endpoint, _CONTEXTS)
    max_tokens = matrix.max_tokens or endpoint.at_most(_MAX_TOKENS, 1 / 2)
    sizes = {context: prompts.room(endpoint, context, max_tokens) for context in contexts}
    matrix = replace(matrix, contexts=contexts, max_tokens=max_tokens)
    run.result.settings |= SAMPLING | asdict(matrix)
    sizer = prompts.Sizer()
    if max(contexts):
        sizer = await prompts.Sizer.measure(endpoint, f"{prompts.nonce()}: {prompts.essay(0)}")
    mark, others = prompts.nonce(), run.first.requests

    async def one(context: int, streams: int, window_s: float) -> None:
        words = sizer.words(sizes[context])
        unique = round(words * matrix.unique_percent / 100)
        shared = f"{mark}:{prompts.filler(words - unique, mark)} " if words > unique else ""
        texts = [shared + prompts.cold(unique, prompts.essay(n)) for n in range(streams)]
        async with run.sample(context, streams) as sample:
            load = Load(run.patience_s)
            if shared and streams > 1:  # or all the streams might prefill it side by side
                primer = await run.chat([user(texts[0])], context, max_tokens=1)
                load.primed_s = primer.ttft_s or 0
            await _window(run, matrix, load, sample, texts, window_s)
            rates.check_length(sample, sizes[context])
        await _drain(run, others)

    cells = list(product(contexts, matrix.concurrency))
    for context, streams in cells:  # the matrix's edges meet every batch size and every length
        if matrix.warmup_s and (context == min(contexts) or streams == min(matrix.concurrency)):
            await one(context, streams, matrix.warmup_s)
    await run.begin_measuring(len(cells) * matrix.repeats)
    order = random.Random(matrix.seed)
    for _ in range(matrix.repeats):
        for context, streams in order.sample(cells, len(cells)):
            await one(context, streams, matrix.window_s)


def _allow_sockets(streams: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < (needed := streams + _OTHER_FILES):
        raise BadInputError(
            f"--concurrency {streams} needs {needed} open files, and the hard limit is {hard}: "
            "ask for fewer streams, or raise that limit (`ulimit -Hn`)"
        )
    # A stream's last socket may still be closing while it opens the next.
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2 * needed)), hard))


async def _window(
    run: Run, matrix: Matrix, load: Load, sample: Sample, texts: Sequence[str], window_s: float
) -> None:
    fields = {"temperature": matrix.temperature, "max_tokens": matrix.max_tokens}
    async with sustained(load, run.endpoint, texts, SAMPLING | fields | {"ignore_eos": True}):
        reached = await _wait_for_load(run, load, sample, matrix.load_timeout_s)
        await load.pause(min(2.0, window_s / 10))  # the last prefill's step is not decode
        polls = [await metrics.read(run.endpoint)]
        start, cpu_start = time.perf_counter(), time.thread_time()
        end = start + window_s
        while (left_s := end - time.perf_counter()) > 0:
            run.progress.now(f"{_doing(run, load, sample)}, {left_s:.0f} s left")
            await load.pause(min(_POLL_S, left_s))
            polls.append(await metrics.read(run.endpoint))
        sample.client_cpu = (time.thread_time() - cpu_start) / (time.perf_counter() - start)
        await load.close_window(end, queued=bool(polls[-1].waiting) or not load.reached)
    rates.rate_window(sample, load.replies, start, end)
    if finished := [reply for reply in load.replies if reply.finish_reason]:
        run.keep_for_recount(sample, finished[0])
    sample.draft_acceptance = polls[-1].acceptance_since(polls[0])
    underfilled = (sample.active_streams or 0) < 0.9 * len(texts)
    if queues := [poll.waiting for poll in polls if poll.waiting is not None]:
        sample.largest_queue = round(max(queues))
        # A stream that starts its next request passes through the queue for a moment.
        sample.capacity_limited = sum(map(bool, queues)) > len(queues) / 2
    else:
        sample.capacity_limited = underfilled and len(texts) > 1
    if underfilled and not sample.capacity_limited:
        sample.notes.append("Streams spent over a tenth of a window not decoding.")
    if not reached and not sample.capacity_limited:
        sample.reject("method", "the load was not reached before the window: raise --load-timeout")
    if all(poll.requests > len(texts) for poll in polls):
        sample.notes.append("The server also worked for another client.")
    if sample.client_cpu > _BUSIEST_CLIENT:
        sample.reject("client", f"this client used {sample.client_cpu:.0%} of a core")


def _doing(run: Run, load: Load, sample: Sample) -> str:
    streams = f"{load.producing} of {sample.concurrency} streams decoding"
    return f"{run.step} context {sample.context:,}: {streams}"


async def _wait_for_load(run: Run, load: Load, sample: Sample, timeout_s: float) -> bool:
    """True once every stream has decoded; False when the server is full, or time is up."""
    began = changed = moved = time.perf_counter()
    reached = 0
    while (now := time.perf_counter()) < began + timeout_s:
        await load.pause(min(_POLL_S, 0.02 + (now - began) / 10))
        if load.reached == sample.concurrency:
            return True
        run.progress.now(f"{_doing(run, load, sample)}, waiting for the rest")
        state = await metrics.read(run.endpoint)
        if state.waiting != 0 or load.reached > reached:
            moved, reached = now, load.reached
        elif reached:
            load.require_life(sample.concurrency - reached, moved)
        if not (state.waiting and state.running and state.running <= load.producing):
            changed = now
        elif now - changed > _FULL_FOR_S:
            break
    return False


async def _drain(run: Run, others: float) -> None:
    """Waits for the cancelled requests to leave the server before the next cell starts."""
    began = time.monotonic()
    while time.monotonic() < began + _DRAIN_S:
        state = await metrics.read(run.endpoint)
        if state.requests <= others:
            return
        await asyncio.sleep(0.05)

"""Servers that hang or flatter themselves are rejected, and healthy ones like them are not."""

import asyncio
import time

import pytest

from tests.support.bench.commands import bench
from tests.support.bench.fake_server import FakeServer
from vllm_ds4_overlay.client.bench import rates, run
from vllm_ds4_overlay.client.bench.kinds import load
from vllm_ds4_overlay.client.reply import Reply, RequestError

DECODE = "decode --contexts 0 --warmup 0 --repeats 1 --window 0.3"
ASLEEP = 3600
MOST_UNTIMED = rates._MOST_UNTIMED


class Hanging(FakeServer):
    """The requests of these numbers stop for good, after some events or before any."""

    numbers, events = (), 0

    async def _generate(self, request, body, timing):
        body["hangs"] = self.timings.index(timing) + 1 in self.numbers
        if body["hangs"] and not self.events:
            await asyncio.sleep(ASLEEP)
        return await super()._generate(request, body, timing)

    def _deltas(self, body, answer):
        for index, (delta, tokens) in enumerate(super()._deltas(body, answer)):
            yield delta, ASLEEP * self.tok_s if body["hangs"] and index == self.events else tokens


@pytest.fixture
def hanging(serve, monkeypatch):
    monkeypatch.setattr(load, "_PAUSED_S", 0.1)

    def hanging(numbers, events, **settings):
        server = serve(Hanging, **settings)
        server.numbers, server.events = numbers, events
        return server

    return hanging


def assert_stalled(done):
    (rejection,) = done.samples[-1]["rejected"]
    assert (done.status, rejection["rule"]) == (1, "failed") and "silent" in rejection["reason"]


@pytest.mark.parametrize(
    ("numbers", "events", "vllm", "more"),
    [
        ([3], 2, True, ""),
        ([3], 2, False, "--max-tokens 100"),
        ([3], 0, True, ""),
        ([3], 0, False, "--max-tokens 100 --load-timeout 0.5"),
        ([17], 0, True, "--max-tokens 10"),
        (range(17), 2, True, ""),
    ],
    ids=["decoding", "no metrics", "prefill", "prefill, no metrics", "second request", "all"],
)
def test_a_hung_stream_among_16_fails_its_window(hanging, numbers, events, vllm, more):
    server = hanging(numbers, events, vllm=vllm, tok_s=200)
    assert_stalled(bench(server.url, f"{DECODE} --concurrency 16 --stall 0.5 {more}"))


@pytest.mark.parametrize("events", [0, 2])
def test_a_stalled_turn_fails_without_waiting_for_the_timeout(hanging, events):
    assert_stalled(bench(hanging([2], events).url, "tg --max-tokens 30 --stall 0.5"))


def test_a_stall_in_the_warmup_ends_the_run(hanging):
    done = bench(hanging([1], 2).url, "tg --max-tokens 30 --stall 0.1")
    assert done.status == 1 and "silent" in done.json["rejected"][0]["reason"]


def test_a_prefill_may_be_silent_for_as_long_as_the_warmups_was(serve):
    server = serve(ttft_s=1)
    assert bench(server.url, "prefill --contexts 64 --repeats 1 --stall 0.2").status == 0


def test_a_preempted_stream_gets_room_to_show_that_it_lives(monkeypatch):
    monkeypatch.setattr(load, "_PAUSED_S", 0)

    async def close(resumes):
        end = time.perf_counter()
        live, paused = (Reply(end - 1, times=[end - 1, at], totals=[1, 2]) for at in (end, end - 1))
        streams = load.Load(0.1 + ASLEEP * resumes, replies=[live, paused])
        streams.open = {0: live, 1: paused}

        def make_room(_):
            paused.times[-1] += 2 * resumes

        streams.tasks = [asyncio.create_task(asyncio.sleep(ASLEEP)) for _ in range(2)]
        streams.tasks[0].add_done_callback(make_room)
        await asyncio.wait_for(streams.close_window(end, queued=True), 60)

    asyncio.run(close(resumes=True))
    with pytest.raises(RequestError, match="1 stream stayed silent"):
        asyncio.run(close(resumes=False))


@pytest.mark.parametrize("vllm", [True, False])
def test_fifty_tokens_in_the_first_event_are_rejected(serve, monkeypatch, vllm):
    monkeypatch.setattr(rates, "_MOST_UNTIMED", MOST_UNTIMED)
    done = bench(
        serve(first_chunk=50, tok_s=2000, vllm=vllm).url, "coding --repeats 1 --max-tokens 256"
    )
    assert done.rules == [["burst"]]


class Hiding(FakeServer):
    """The first `hidden` tokens are counted and not sent."""

    hidden = 0

    def _deltas(self, body, answer):
        done = 0
        for _, tokens in super()._deltas(body, answer):
            done += tokens
            yield {"content": " word" * tokens * (done > self.hidden)}, tokens


@pytest.mark.parametrize(("hidden", "rules"), [(0, []), (6, []), (128, ["method"])])
@pytest.mark.parametrize("line", ["tg", f"{DECODE} --concurrency 4 --max-tokens 256"])
def test_tokens_that_only_the_final_count_holds_are_rejected(serve, line, hidden, rules):
    server = serve(Hiding, vllm=False, tok_s=1000)
    server.hidden = hidden
    assert bench(server.url, line).rules[-1] == rules


class Silent(FakeServer):
    """Says nothing of its cache. A prompt takes no time if it has at most `free` tokens."""

    free = 1 << 30

    def _cached(self, prompt):
        self.ttft_s = 0.05 if len(prompt) <= self.free else 0.6
        return 0


@pytest.mark.parametrize(
    ("free", "context", "rules"),
    [(1 << 30, "8k", ["cached"]), (20_000, "16k", ["cached"]), (4000, "2k", [])],
    ids=["all cached", "only the control cold", "fixed costs hide a short prefill"],
)
def test_a_prompt_that_takes_no_longer_than_an_empty_one_is_cached(
    serve, monkeypatch, free, context, rules
):
    server, chat = serve(Silent, vllm=False, fault="no-details"), run.Run.chat
    server.free = free

    async def on_the_servers_clock(*arguments, **fields):  # so that no hiccup decides
        reply = await chat(*arguments, **fields)
        reply.sent = reply.times[0] - server.ttft_s
        return reply

    monkeypatch.setattr(run.Run, "chat", on_the_servers_clock)
    assert bench(server.url, f"prefill --contexts {context} --repeats 1").rules == [rules]

"""Counting and timing, on a clock that the test controls."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_ds4_overlay.client.bench.rates import rate_decode, rate_window
from vllm_ds4_overlay.client.bench.result import Sample
from vllm_ds4_overlay.client.reply import Reply, RequestError


def event(delta, total=None, finish=None):
    usage = None if total is None else {"prompt_tokens": 9, "completion_tokens": total}
    choices = [] if delta is None else [{"delta": delta, "finish_reason": finish}]
    return json.dumps({"choices": choices, "usage": usage}, ensure_ascii=False).encode()


def steady(rate, chunk, events, running=True, start=0.25, name="reasoning"):
    reply = Reply()
    reply.add(event({"role": "assistant", "content": ""}, 0 if running else None), 0.001)
    for index in range(events):
        total = 1 + chunk * index
        delta = {name if index < events / 2 else "content": "x"}
        reply.add(event(delta, total if running else None), start + chunk * index / rate)
    reply.add(event({}, total, "length"), 1000)
    reply.add(event(None, total), 1001)
    return reply


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("running", [True, False])
def test_five_tokens_a_chunk_with_reasoning_first_gives_the_true_rate_and_ttft(running, name):
    reply = steady(200, 5, 52, running, name=name)
    assert (reply.completion_tokens, len(reply.times)) == (256, 52)
    assert reply.decode_tok_s == pytest.approx(200)
    assert reply.ttft_s == 0.25


@pytest.mark.parametrize("running", [True, False])
@pytest.mark.parametrize(("held", "rules"), [(10, []), (16, ["burst"]), (50, ["burst"])])
def test_events_that_a_proxy_held_back_do_not_pass_for_speed(running, held, rules):
    reply, sample = steady(50, 1, 256, running), Sample(context=0)
    reply.times = [max(moment, reply.times[held - 1]) for moment in reply.times]
    rate_decode(sample, reply)
    assert [rejection.rule for rejection in sample.rejected] == rules
    assert rules or "held 10 tokens" in sample.notes[0]


def delivered(chunks, running, untimed=0):
    """A reply at 200 tok/s. The `untimed` tokens came first, and only the final count has them."""
    reply, sample, total = Reply(), Sample(context=0), 0
    for tokens in chunks:
        total += tokens
        reply.add(event({"content": " word" * tokens}, total if running else None), total / 200)
    reply.add(event(None, total + untimed), total / 200)
    rate_decode(sample, reply)
    return sample


@given(st.integers(1, 200), st.lists(st.integers(1, 6), min_size=130, max_size=300), st.booleans())
def test_a_rate_is_nearly_true_or_rejected_and_a_parser_may_hold_a_few(held, steps, running):
    sample = delivered([held, *steps], running)
    assert sample.rejected or sample.decode_tok_s < 200 * 1.075
    assert held > 8 or not sample.rejected


def test_a_running_count_that_leaps_at_the_end_is_rejected_unless_its_time_passed():
    assert delivered([1] * 128, running=True, untimed=128).rejected[0].rule == "burst"
    assert not delivered([1] * 128 + [128], running=True).rejected


@pytest.mark.parametrize("usage", [{}, {"prompt_tokens": 0, "completion_tokens": 0}])
def test_an_empty_usage_in_every_event_is_not_a_running_count(usage):
    reply = Reply()
    for moment in range(3):
        document = {"choices": [{"delta": {"content": "x"}}], "usage": usage}
        reply.add(json.dumps(document).encode(), moment)
    reply.add(event(None, 11), 2)
    assert reply.tokens_by(1) == 6


def test_tokens_without_text_are_output():
    reply = Reply()
    for moment, delta, total in [(0, {"role": "assistant"}, 0), (1, {}, 1), (3, {}, 5)]:
        reply.add(event(delta, total), moment)
    assert (reply.ttft_s, reply.decode_tok_s) == (1, 2)


@given(st.lists(st.text(min_size=1), min_size=1), st.sampled_from([b"\n", b"\r\n"]), st.data())
def test_a_stream_reads_the_same_however_it_is_cut(texts, newline, data):
    lines = [b": ping", *(b"data: " + event({"content": t}) for t in texts), b"data:[DONE]", b""]
    stream = (newline * 2).join(lines)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)))))
    reply = Reply()
    for start, end in pairwise([0, *cuts, len(stream)]):
        reply.feed(stream[start:end])
    assert (reply.content, len(reply.times)) == ("".join(texts), len(texts))


@given(st.binary().filter(lambda data: data.strip() not in (b"", b"[DONE]") and b"{" not in data))
def test_what_is_not_an_event_is_an_error_of_ours(data):
    with pytest.raises(RequestError, match="not a chat completion"):
        Reply().add(data, 0)


@given(st.integers(1, 8), st.integers(1, 6), st.booleans(), st.floats(0.4, 1), st.floats(0.1, 1))
def test_a_window_is_exact_wherever_its_edges_fall(streams, chunk, running, start, length):
    replies = [steady(100, chunk, 200, running, start=0.01 * n) for n in range(streams)]
    sample = Sample(context=0, concurrency=streams)
    rate_window(sample, replies, start, min(1.98, start + length))
    assert sample.decode_tok_s == pytest.approx(100 * streams)
    assert (sample.itl_ms, sample.gap_p99_ms) == pytest.approx((10, 10 * chunk))
    assert sample.active_streams == pytest.approx(streams)

"""Turns replies into a sample's figures, and rejects a figure that their timing cannot support."""

import bisect
import statistics
from collections.abc import Sequence
from itertools import pairwise

from vllm_ds4_overlay.client.bench.result import Sample
from vllm_ds4_overlay.client.endpoint import Endpoint
from vllm_ds4_overlay.client.reply import Reply

_FASTEST_STREAM_TOK_S = 20_000
_SIZING_ERROR_TOKENS = 128
_HELD_BY_A_PARSER = 8
_LARGEST_STEP = 16  # a draft's whole block can come in one event
_MOST_UNTIMED = 0.045  # so that a rate is off by less than `compare` would believe
_MOST_UNSEEN = 0.1  # special tokens have no text, and text can be tokenized in several ways


def rate_decode(sample: Sample, reply: Reply) -> None:
    sample.decode_tok_s = rate = reply.decode_tok_s
    if reply.completion_tokens < 2:
        sample.reject("failed", "the reply has too few tokens to time")
    elif rate is None or rate > _FASTEST_STREAM_TOK_S or _came_in_a_burst(reply):
        sample.reject("burst", "much of the reply came at once; is a proxy buffering it?")
    elif (first := round(reply.tokens_by(reply.times[0]))) > 1:
        excess = (first - 1) / max(1, reply.completion_tokens - first)
        sample.notes.append(
            f"The first read held {first} tokens, so the formula reads {excess:.1%} high."
        )


def check_length(sample: Sample, sent_tokens: int) -> None:
    """Rejects a sample whose prompt the server cut short, as some do without a word."""
    if (read := sample.prompt_tokens) and read < 0.9 * sent_tokens - _SIZING_ERROR_TOKENS:
        sample.reject("method", f"the server read {read:,} of about {sent_tokens:,} prompt tokens")


def rate_prefill(sample: Sample, frame_tokens: int) -> None:
    """Sets the rate of a prompt that starts with a nonce. Only its template may be cached."""
    assert sample.prompt_tokens and sample.ttft_s
    cached = sample.cached_tokens
    if cached is None:
        sample.notes.append("The server does not report cached tokens.")
    if cached and cached > frame_tokens:
        sample.reject("cached", f"{cached:,} of {sample.prompt_tokens:,} cold tokens were cached")
        cached = 0  # keep the figure that it would have claimed
    sample.prefill_tok_s = max(0, sample.prompt_tokens - (cached or 0)) / sample.ttft_s


def rate_window(sample: Sample, replies: Sequence[Reply], start: float, end: float) -> None:
    replies = [r for r in replies if r.times and r.times[0] < end and r.times[-1] > start]
    tokens = sum(reply.tokens_by(end) - reply.tokens_by(start) for reply in replies)
    if not tokens:
        sample.reject("failed", "no tokens arrived in the window")
        return
    sample.completion_tokens, sample.decode_tok_s = round(tokens), tokens / (end - start)
    sample.prompt_tokens = round(statistics.median(reply.prompt_tokens for reply in replies))
    gaps: list[float] = []
    decoding_s = decoded = 0.0
    sample.events = 0
    for reply in replies:
        first, last = max(start, reply.times[0]), min(end, reply.times[-1])
        decoding_s += last - first
        decoded += reply.tokens_by(last) - reply.tokens_by(first)
        low, high = (bisect.bisect(reply.times, moment) for moment in (start, end))
        sample.events += high - low
        gaps += (b - a for a, b in pairwise(reply.times[max(0, low - 1) : high + 1]))
    sample.active_streams = decoding_s / (end - start)
    bursts = [_came_in_a_burst(reply) for reply in replies if reply.finish_reason]
    if decoded < tokens / 4 or not decoding_s or sum(bursts) > len(replies) / 2:
        sample.reject("burst", "much of each reply came at once; is a proxy buffering them?")
        return
    sample.per_user_tok_s, sample.itl_ms = decoded / decoding_s, 1000 * decoding_s / decoded
    sample.gap_p99_ms = 1000 * sorted(gaps)[int(0.99 * len(gaps))]
    if not all(reply.counts_as_it_goes for reply in replies):
        sample.notes.append("No running usage: each reply's count was spread over its events.")


def _came_in_a_burst(reply: Reply) -> bool:
    """Whether many tokens were held back until the first event, or only counted at the last."""
    times, tokens = reply.times, reply.completion_tokens
    if not times or times[0] == times[-1]:
        return tokens > _LARGEST_STEP
    # The events of one burst may take several reads.
    soon = times[0] + (times[-1] - times[0]) / 100
    early, late = reply.tokens_by(soon), 0.0
    if not reply.counts_as_it_goes:  # one event may hold many, which only its text shows
        text = sum(reply.sizes[: bisect.bisect(times, soon)])
        early = max(early, tokens * text / max(1, sum(reply.sizes)))
    elif len(times) > 2 and times[-2] > times[0]:
        rate = (reply.totals[-2] - reply.totals[0]) / (times[-2] - times[0])
        late = tokens - reply.totals[-2] - rate * (times[-1] - times[-2])
    usual = min(_LARGEST_STEP, _HELD_BY_A_PARSER + tokens / len(times))
    return max(early - tokens / 100, late) > max(usual, _MOST_UNTIMED * tokens)


async def hidden_tokens(endpoint: Endpoint, reply: Reply) -> int:
    """The tokens that a final count includes and the text lacks, or 0 if they are few."""
    tokens = reply.completion_tokens
    allowed = max(_LARGEST_STEP, _MOST_UNSEEN * tokens)
    if reply.counts_as_it_goes or tokens - len(reply.times) <= allowed:
        return 0
    calls = "".join(call.name + call.arguments for call in reply.tool_calls.values())
    seen = await endpoint.count_tokens(f".{reply.reasoning}{reply.content}{calls}")
    hidden = tokens - (seen - await endpoint.count_tokens("."))
    return hidden if hidden > allowed else 0

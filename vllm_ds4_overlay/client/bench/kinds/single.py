"""Timing one request that has the server to itself."""

from typing import Any

from vllm_ds4_overlay.client import metrics
from vllm_ds4_overlay.client.bench.kinds.untimed import came_in_a_burst
from vllm_ds4_overlay.client.bench.result import Sample
from vllm_ds4_overlay.client.bench.run import Run
from vllm_ds4_overlay.client.endpoint import Messages
from vllm_ds4_overlay.client.reply import Reply

_FASTEST_STREAM_TOK_S = 20_000
_SIZING_ERROR_TOKENS = 128


async def timed(run: Run, sample: Sample, messages: Messages, **fields: Any) -> Reply:
    before = await metrics.read(run.endpoint)
    history = len(messages) // 2 * fields["max_tokens"]
    reply = await run.chat(messages, sample.context + history, **fields)
    if reply.completion_tokens > 1:
        run.keep_for_recount(sample, reply)
    after = await metrics.read(run.endpoint)
    sample.prompt_tokens, sample.completion_tokens = reply.prompt_tokens, reply.completion_tokens
    sample.events, sample.ttft_s = len(reply.times), reply.ttft_s
    sample.cached_tokens = reply.cached_tokens
    if reply.cached_tokens is None:
        sample.cached_tokens = after.cache_hits_since(before)
    sample.draft_acceptance = after.acceptance_since(before)
    if (after.generated or 0) - (before.generated or 0) > 2 * reply.completion_tokens + 8:
        sample.notes.append("The server also worked for another client.")
    return reply


def rate_decode(sample: Sample, reply: Reply) -> None:
    sample.decode_tok_s = rate = reply.decode_tok_s
    if reply.completion_tokens < 2:
        sample.reject("failed", "the reply has too few tokens to time")
    elif rate is None or rate > _FASTEST_STREAM_TOK_S or came_in_a_burst(reply):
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

"""The protocols of a single stream: TG-v1 and the coding probe."""

from vllm_ds4_overlay.client import prompts
from vllm_ds4_overlay.client.bench import rates
from vllm_ds4_overlay.client.bench.run import SAMPLING, Run
from vllm_ds4_overlay.client.endpoint import user

_CODING_TOKENS = 2000
_TURN_TOKENS = 256
_TURNS = 3
_QUESTION_TOKENS = 96  # room for a later turn's question and markup
_REUSABLE_TOKENS = 2048  # caches keep whole blocks, so a short context may rightly miss
# DeepSeek's template would drop earlier reasoning, and the history would not be append-only.
_TEMPLATE = {"drop_thinking": False}


async def tg(run: Run, *, context: int, max_tokens: int) -> None:
    """A cold warm-up builds the context, then three append-only turns are timed."""
    endpoint = run.endpoint
    size = prompts.room(endpoint, context, (_TURNS + 1) * max_tokens + _TURNS * _QUESTION_TOKENS)
    standard = max_tokens == _TURN_TOKENS and not endpoint.extra_body
    run.result.settings |= {
        "protocol": "TG-v1" if standard else "TG-v1, modified",
        "contexts": [context],
        "max_tokens": max_tokens,
        **SAMPLING,
    }
    fields = {"max_tokens": max_tokens, "ignore_eos": True, "chat_template_kwargs": _TEMPLATE}
    sizer = await prompts.Sizer.measure(endpoint, prompts.essay(0)) if size else prompts.Sizer()
    messages = [user(prompts.cold(sizer.words(size), prompts.essay(0)))]
    async with run.sample(context) as warmup:
        reply = await run.timed(warmup, messages, **fields, **SAMPLING)
        rates.rate_prefill(warmup, sizer.frame_tokens if size else reply.prompt_tokens)
        rates.check_length(warmup, size)
    run.result.rejected += warmup.rejected
    await run.begin_measuring(_TURNS)
    for turn in range(1, _TURNS + 1):
        messages += [reply.as_message(), user(prompts.essay(turn))]
        async with run.sample(context) as sample:
            reply = await run.timed(sample, messages, **fields, **SAMPLING)
            rates.rate_decode(sample, reply)
            if reply.completion_tokens < max_tokens:
                sample.notes.append(f"A turn ended before its {max_tokens} tokens.")
            cached = sample.cached_tokens
            if size >= _REUSABLE_TOKENS and cached is not None and cached < size / 2:
                sample.notes.append("A turn did not reuse its context, so its TTFT is a cold one.")
        if sample.completion_tokens is None:  # no reply to append to
            return


async def coding(run: Run, *, repeats: int, max_tokens: int | None, temperature: float) -> None:
    """One programming task, again and again, each answer ending by itself."""
    max_tokens = max_tokens or run.endpoint.at_most(_CODING_TOKENS, 1 / 2)
    fields = SAMPLING | {"temperature": temperature, "max_tokens": max_tokens}
    run.result.settings |= {"prompt": prompts.CODING_TASK, "repeats": repeats, **fields}

    async def one() -> None:
        async with run.sample(0) as sample:
            reply = await run.timed(sample, [user(prompts.CODING_TASK)], **fields)
            rates.rate_decode(sample, reply)

    await one()
    await run.begin_measuring(repeats)
    for _ in range(repeats):
        await one()

"""Cold prefill: prompt tokens over the time to first token, for each sample on its own."""

from collections.abc import Sequence
from http import HTTPStatus

from vllm_ds4_overlay.client import prompts
from vllm_ds4_overlay.client.bench import rates
from vllm_ds4_overlay.client.bench.outliers import FASTEST_PREFILL_TOK_S, SATURATING_TOKENS
from vllm_ds4_overlay.client.bench.result import Sample
from vllm_ds4_overlay.client.bench.run import SAMPLING, SLOWER, Run
from vllm_ds4_overlay.client.endpoint import user
from vllm_ds4_overlay.client.reply import Reply, RequestError

_CONTEXTS = (8 << 10, 64 << 10, 128 << 10)
_LONGEST_WARMUP = 128 << 10
_REFERENCE = 8 << 10
_TASK = "Summarise this."
_SHORTEST_JUDGED = 1 << 10
_CONTROL = 32 << 10  # long enough that no launch overhead hides its prefill
_BENEFIT_OF_THE_DOUBT = 5  # for a server that reports its cache


async def prefill(run: Run, *, contexts: Sequence[int] | None, repeats: int) -> None:
    contexts = contexts or prompts.fitting(run.endpoint, _CONTEXTS)
    prompts.room(run.endpoint, max(contexts), 1)
    run.result.settings |= {"contexts": contexts, "repeats": repeats}
    sizer = await prompts.Sizer.measure(run.endpoint, _TASK)

    async def one(context: int) -> Sample:
        size = prompts.room(run.endpoint, context, 1)
        prompt = prompts.cold(sizer.words(size), _TASK)
        async with run.sample(context) as sample:
            await run.timed(sample, [user(prompt)], max_tokens=1, **SAMPLING)
            rates.rate_prefill(sample, sizer.frame_tokens)
            rates.check_length(sample, size)
        return sample

    for context in sorted({min(context, _LONGEST_WARMUP) for context in contexts}):
        await one(context)
    # Every long prompt needs a shorter neighbour, and one of a few tokens says nothing of rates.
    if min((c for c in contexts if c >= SATURATING_TOKENS), default=0) > _REFERENCE:
        run.references.append(await one(_REFERENCE))
    await run.begin_measuring(len(contexts) * repeats)
    for context in [*contexts] * repeats:
        await one(context)
    await _reject_silent_caching(run, sizer)


async def _reject_silent_caching(run: Run, sizer: prompts.Sizer) -> None:
    """Rejects prompts that took hardly longer than an empty one, whatever the server says.

    On fast GPUs a request's fixed costs can hide a short prefill, so a long one is tried first.
    """

    async def probe(size: int) -> Reply:
        return await run.chat([user(prompts.cold(sizer.words(size), _TASK))], size, max_tokens=1)

    judged = [s for s in run.samples if not s.rejected and s.context >= _SHORTEST_JUDGED]
    if not judged:
        return
    empty_s = min([(await probe(0)).ttft_s or 0 for _ in range(2)])
    is_reported = judged[0].cached_tokens is not None
    fastest = FASTEST_PREFILL_TOK_S * (_BENEFIT_OF_THE_DOUBT if is_reported else 1)

    def is_too_fast(item: Sample | Reply) -> bool:
        return (item.prompt_tokens or 0) > fastest * ((item.ttft_s or 0) - empty_s)

    if not (suspects := list(filter(is_too_fast, judged))):
        return
    size = prompts.room(run.endpoint, run.endpoint.at_most(_CONTROL), 1)
    try:
        control = await probe(size)
    except RequestError as error:
        if error.status != HTTPStatus.BAD_REQUEST:
            raise
        run.result.notes.append("The server takes no prompt long enough to show a silent cache.")
        return
    believed = 0 if is_too_fast(control) else SLOWER * control.prompt_tokens / (control.ttft_s or 1)
    for sample in suspects:
        if (sample.prefill_tok_s or 0) > believed:
            took = f"it took {sample.ttft_s:.3g} s, and an empty prompt {empty_s:.3g} s"
            sample.reject("cached", f"{took}; does the server cache without saying so?")

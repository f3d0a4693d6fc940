"""The coding probe: one programming task, again and again, each answer ending by itself."""

from vllm_ds4_overlay.client.bench.kinds import single
from vllm_ds4_overlay.client.bench.run import SAMPLING, Run
from vllm_ds4_overlay.client.endpoint import user
from vllm_ds4_overlay.client.prompts import CODING_TASK

_MAX_TOKENS = 2000


async def coding(run: Run, *, repeats: int, max_tokens: int | None, temperature: float) -> None:
    max_tokens = max_tokens or min(_MAX_TOKENS, (run.endpoint.max_model_len or 1 << 30) // 2)
    fields = SAMPLING | {"temperature": temperature, "max_tokens": max_tokens}
    run.result.settings |= {"prompt": CODING_TASK, "repeats": repeats, **fields}

    async def one() -> None:
        async with run.sample(0) as sample:
            single.rate_decode(
                sample, await single.timed(run, sample, [user(CODING_TASK)], **fields)
            )

    await one()
    await run.begin_measuring(repeats)
    for _ in range(repeats):
        await one()

"""Runs the chosen checks, one after another."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.client import prompts, records
from vllm_ds4_overlay.client.check import decoding, logprobs, recall, replies
from vllm_ds4_overlay.client.check.base import CheckClient, CheckResult, verdict
from vllm_ds4_overlay.client.display import Progress
from vllm_ds4_overlay.client.endpoint import Endpoint
from vllm_ds4_overlay.client.records import Record
from vllm_ds4_overlay.client.reply import RequestError

Check = Callable[[CheckClient], Awaitable[list[CheckResult]]]
CHECKS: dict[str, Check] = {
    "answers": replies.answers,
    "tools": partial(replies.tool_call, name="tools", choice="required"),
    "auto-tools": partial(replies.tool_call, name="auto-tools", choice="auto"),
    "reasoning": replies.reasoning,
    "literal-think": replies.literal_think,
    "long-reply": decoding.long_reply,
    "sampled": decoding.sampled,
    "batch": partial(decoding.batch, name="batch", size=8, long=False),
    "long-batch": partial(decoding.batch, name="long-batch", size=4, long=True),
    "needles": recall.needles,
    "sessions": recall.sessions,
    "draft": decoding.draft,
}
_CONTEXT = 32 << 10
_MAX_TOKENS = 2048
_REMINDER_S = 10.0
_PATIENCE_S = 300.0


class CheckReport(Record):
    format: Literal["vllm-ds4-check"] = "vllm-ds4-check"
    version: Literal[1] = 1
    url: str
    model: str
    passed: bool
    checks: list[CheckResult]


def choose(
    only: Sequence[str],
    skip: Sequence[str],
    record: Path | None,
    against: Path | None,
    tolerance: float | None,
    context: int | None,
) -> dict[str, Check]:
    if unknown := [name for name in (*only, *skip) if name not in CHECKS]:
        raise BadInputError(f"no check is called {unknown[0]!r}: choose from {', '.join(CHECKS)}")
    if tolerance and not against:
        raise BadInputError("--tolerance is the limit of a comparison, so it needs --against")
    chosen: dict[str, Check] = {}
    if against:  # it goes first, since it may refuse the context
        recording = logprobs.read(against)
        chosen["against"] = partial(
            logprobs.against, recording=recording, tolerance=tolerance, context=context
        )
    names = only or (() if record or against else tuple(CHECKS))
    chosen |= {name: CHECKS[name] for name in names if name not in skip}
    if record:
        records.require_new(record)
        chosen["record"] = partial(logprobs.record, path=record)
    if not chosen:
        raise BadInputError("--skip leaves nothing to check")
    return chosen


async def run_checks(
    endpoint: Endpoint,
    chosen: dict[str, Check],
    context: int | None,
    max_tokens: int | None,
    progress: Progress,
) -> CheckReport:
    await endpoint.wait_until_ready(progress)
    endpoint.patience_s = min(_PATIENCE_S, endpoint.timeout_s)
    context = context or endpoint.at_most(_CONTEXT, 1 / 2)
    max_tokens = max_tokens or endpoint.at_most(_MAX_TOKENS, 1 / 4)
    prompts.room(endpoint, context, max_tokens)
    client, results = CheckClient(endpoint, context, max_tokens), []
    for step, (name, run) in enumerate(chosen.items(), 1):
        progress.now(label := f"[{step}/{len(chosen)}] {name}")
        reminder = asyncio.create_task(_remind(label, progress))
        try:
            found = await run(client)
        except RequestError as error:
            found = [verdict(name, [str(error)], "")]
        finally:
            reminder.cancel()
        progress.say(f"{label}: {', '.join(result.status for result in found)}")
        results += found
    passed = all(result.status != "fail" for result in results)
    return CheckReport(url=endpoint.url, model=endpoint.model, passed=passed, checks=results)


async def _remind(label: str, progress: Progress) -> None:
    """A long prompt takes minutes, and a log has no live line. The reminders thin out."""
    waited = 0.0
    while True:
        await asyncio.sleep(pause := max(_REMINDER_S, waited / 2))
        waited += pause
        progress.say(f"{label}: still running after {waited:.0f} s")

"""Runs the chosen checks, one after another."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import uvloop

from vllm_ds4_overlay.bench import files, prompts
from vllm_ds4_overlay.bench.checks import draft, logprobs, recall, replies
from vllm_ds4_overlay.bench.checks.probe import Finding, Probe, verdict
from vllm_ds4_overlay.bench.display import Progress
from vllm_ds4_overlay.bench.endpoint import Endpoint, Target
from vllm_ds4_overlay.bench.reply import RequestError
from vllm_ds4_overlay.bench.result import Record
from vllm_ds4_overlay.errors import BadInputError

Check = Callable[[Probe], Awaitable[list[Finding]]]
CHECKS: dict[str, Check] = {
    "answers": replies.answers,
    "tools": replies.tools,
    "auto-tools": replies.auto_tools,
    "reasoning": replies.reasoning,
    "literal-think": replies.literal_think,
    "needles": recall.needles,
    "sessions": recall.sessions,
    "draft": draft.draft,
}
_CONTEXT = 32 << 10
_MAX_TOKENS = 2048


@dataclass(frozen=True)
class Request:
    target: Target
    only: Sequence[str] = ()
    skip: Sequence[str] = ()
    context: int | None = None
    max_tokens: int | None = None
    record: Path | None = None
    against: Path | None = None
    tolerance: float | None = None


class Outcome(Record):
    format: Literal["vllm-ds4-check"] = "vllm-ds4-check"
    version: Literal[1] = 1
    url: str
    model: str
    passed: bool
    checks: list[Finding]


def _chosen(request: Request) -> dict[str, Check]:
    if unknown := [name for name in (*request.only, *request.skip) if name not in CHECKS]:
        raise BadInputError(f"no check is called {unknown[0]!r}: choose from {', '.join(CHECKS)}")
    names = request.only or (() if request.record or request.against else tuple(CHECKS))
    chosen = {name: CHECKS[name] for name in names if name not in request.skip}
    if request.against:
        recording = logprobs.read(request.against)
        tolerance = request.tolerance
        chosen["against"] = partial(logprobs.against, recording=recording, tolerance=tolerance)
    if request.record:
        chosen["record"] = partial(logprobs.record, path=request.record)
    if not chosen:
        raise BadInputError("--skip leaves nothing to check")
    return chosen


def check(request: Request) -> Outcome:
    chosen = _chosen(request)
    claim = files.claimed(request.record) if request.record else nullcontext()
    with claim, Progress.shown() as progress:
        return uvloop.run(_run(request, chosen, progress))


async def _run(request: Request, chosen: dict[str, Check], progress: Progress) -> Outcome:
    endpoint = Endpoint(request.target)
    await endpoint.wait_until_ready(progress)
    limit = endpoint.max_model_len or 1 << 30
    context = request.context or min(_CONTEXT, limit // 2)
    max_tokens = request.max_tokens or min(_MAX_TOKENS, limit // 4)
    prompts.room(endpoint, context, max_tokens)
    probe, findings = Probe(endpoint, context, max_tokens), []
    for step, (name, run) in enumerate(chosen.items(), 1):
        progress.now(label := f"[{step}/{len(chosen)}] {name}")
        try:
            found = await run(probe)
        except RequestError as error:
            found = [verdict(name, [str(error)], "")]
        progress.say(f"{label}: {', '.join(finding.status for finding in found)}")
        findings += found
    passed = all(finding.status != "fail" for finding in findings)
    return Outcome(url=request.target.url, model=endpoint.model, passed=passed, checks=findings)

"""A broken draft still gives right text, only slowly. Its acceptance is the one sign."""

from vllm_ds4_overlay.bench import metrics
from vllm_ds4_overlay.bench.checks.probe import Finding, Probe, verdict
from vllm_ds4_overlay.bench.endpoint import user
from vllm_ds4_overlay.bench.kinds.coding import TASK

_TOKENS = 512
_LEAST_FIRST = 0.5  # sound drafts are reported at 73% or more
_ENOUGH_TRIES = 30


async def draft(probe: Probe) -> list[Finding]:
    before = await metrics.read(probe.endpoint)
    if before.drafts is None:
        return [Finding(name="draft", status="skip", detail="the metrics show no draft model")]
    await probe.ask([user(TASK)], max_tokens=min(probe.max_tokens, _TOKENS))
    acceptance = (await metrics.read(probe.endpoint)).acceptance_since(before)
    if acceptance is None or not acceptance.accepted:
        return [verdict("draft", ["a draft model is set up, but it proposed nothing"], "")]
    summary = f"{acceptance} by position over {acceptance.drafts} drafts"
    counts = acceptance.accepted
    faults = [
        f"position {position + 1} is never accepted"
        for position in range(1, len(counts))
        if counts[position - 1] >= _ENOUGH_TRIES and not counts[position]
    ]
    if acceptance.by_position[0] < _LEAST_FIRST:
        faults.append(f"the first position is under {_LEAST_FIRST:.0%}")
    return [verdict("draft", [summary, *faults] if faults else [], summary)]

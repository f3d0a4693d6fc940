"""Checks the draft's acceptance, since a broken draft still gives right text, only slowly."""

import re

from vllm_ds4_overlay.client import metrics
from vllm_ds4_overlay.client.check.base import CheckClient, CheckResult, garbled, skipped, verdict
from vllm_ds4_overlay.client.endpoint import user
from vllm_ds4_overlay.client.prompts import CODING_TASK

TASK = f"{CODING_TASK} Give only the code."
_TOKENS = 512
_LEAST_FIRST = 0.5  # sound drafts are reported at 73% or more
_LEAST_LATER = 0.1  # of the guesses that follow an accepted one; sound drafts keep 40% or more
_ENOUGH_TRIES = 30
_LOOP_IN_CODE = 200  # characters; a short list of equal values is sound code


async def draft(client: CheckClient) -> list[CheckResult]:
    flags = client.flags
    if flags.get("--disable-log-stats"):
        return [skipped("draft", "--disable-log-stats turns the draft's metrics off")]
    asked = re.search(r'"num_speculative_tokens":(\d+)', flags.get("--speculative-config", ""))
    before = await metrics.fetch(client.endpoint)
    if asked and int(asked[1]) != len(before.accepted):
        shown = len(before.accepted) or "none"
        fault = f"the profile drafts {asked[1]} tokens, and the server's metrics show {shown}"
        return [verdict("draft", [fault, "was it started from this profile?"], "")]
    if before.drafts is None:
        return [skipped("draft", "the metrics show no draft model")]
    reply = await client.ask([user(TASK)], max_tokens=min(client.max_tokens, _TOKENS))
    after = await metrics.fetch(client.endpoint)
    acceptance = after.acceptance_since(before)
    if acceptance is None or not acceptance.accepted:
        return [verdict("draft", ["a draft model is set up, but it proposed nothing"], "")]
    summary = f"{acceptance} by position over {acceptance.drafts} drafts"
    # Any draft can guess a loop.
    faults = [found] if (found := garbled(reply, _LOOP_IN_CODE)) else []
    if acceptance.by_position[0] < _LEAST_FIRST:
        faults.append(f"the first position is under {_LEAST_FIRST:.0%}")
    for position, count in enumerate(acceptance.accepted[1:], 1):
        tries = acceptance.accepted[position - 1]
        if position in after.verified:  # adaptive verification leaves some guesses untried
            tries = min(tries, round(after.verified[position] - before.verified.get(position, 0)))
        if tries >= _ENOUGH_TRIES and count < _LEAST_LATER * tries:
            faults.append(f"position {position + 1} is accepted in {count} of {tries} tries")
    return [verdict("draft", [summary, *faults] if faults else [], summary)]

"""Checks of decoding: alone, sampled, in a batch, after long prompts and with a draft.

The model counts, which is easy at any temperature, and then gives a code from the start of its
prompt. Each request has its own numbers and code, so text from a neighbour is wrong text.
"""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass

from vllm_ds4_overlay.client import metrics, prompts
from vllm_ds4_overlay.client.check.base import (
    SAMPLED,
    CheckClient,
    CheckResult,
    flaw,
    garbled,
    holds,
    quote,
    skipped,
    together,
    verdict,
)
from vllm_ds4_overlay.client.check.recall import codes, fact, spelled
from vllm_ds4_overlay.client.endpoint import user
from vllm_ds4_overlay.client.reply import Reply

# A number and its separator take three tokens, so 200 cross the sliding window and a cache block.
_MOST_NUMBERS, _LEAST_NUMBERS, _TOKENS_PER_NUMBER = 200, 50, 4
_REPLY_TOKENS = 1024
_MOST_OTHER_CHARACTERS = 200  # a sentence before the numbers, and one round the code
_DRAFT_TASK = f"{prompts.CODING_TASK} Give only the code."
_DRAFT_TOKENS = 512
_LEAST_FIRST = 0.5  # sound drafts are reported at 73% or more
_LEAST_LATER = 0.1  # of the guesses that follow an accepted one; sound drafts keep 40% or more
_ENOUGH_TRIES = 30
_LOOP_IN_CODE = 200  # characters; a short list of equal values is sound code


@dataclass(frozen=True)
class Counting:
    numbers: range
    code: int

    def prompt(self, filler_words: int) -> str:
        mark = prompts.nonce()
        return (
            f"{mark}: {fact('Aspen', self.code)}{prompts.filler(filler_words, mark)}\n\n"
            f"Count from {self.numbers[0]} to {self.numbers[-1]}, with commas between the numbers. "
            "Skip none. Then give the code of Aspen on a new line. Write nothing else."
        )

    def fault(self, reply: Reply) -> str | None:
        if found := flaw(reply):
            return found
        text = re.sub(r"[\s,]+(?:and\s+)?", " ", reply.content)
        wanted = " ".join(map(str, self.numbers))
        before, counted, after = text.partition(wanted)
        if not counted:
            words = text[max(0, text.find(wanted[:7])) :].split()
            for place, number in enumerate(wanted.split()):
                if words[place : place + 1] != [number]:
                    return f"{quote(' '.join(words[place:]))} came where {number} belongs"
        other = f"{before} {after}".strip()
        if len(other) > _MOST_OTHER_CHARACTERS or not holds(other, spelled(self.code)):
            return f"the code is {self.code}, not {quote(other)}"
        return None


async def _count(
    client: CheckClient, sampled: Sequence[bool], long: bool = False
) -> tuple[list[Reply], list[str]]:
    """Sends a request for each entry of `sampled`, all at once. Gives the replies and faults."""
    max_tokens = min(client.max_tokens, _REPLY_TOKENS)
    most = max(_LEAST_NUMBERS, min(_MOST_NUMBERS, max_tokens // _TOKENS_PER_NUMBER))
    tasks = []
    for index, code in enumerate(codes(len(sampled))):
        # The replies end one by one, so a batch passes through every smaller size.
        first, count = random.randrange(101, 800), most - index * most // 40
        tasks.append(Counting(range(first, first + count), code))
    words = await client.filler_words(tasks[0].prompt(0), max_tokens) if long else 0
    replies = await together(
        client.ask([user(task.prompt(words))], max_tokens=max_tokens, **(SAMPLED if hot else {}))
        for task, hot in zip(tasks, sampled, strict=True)
    )
    faults = [
        f"{'sampled' if hot else 'greedy'}, after {reply.prompt_tokens:,} tokens: {fault}"
        for task, hot, reply in zip(tasks, sampled, replies, strict=True)
        if (fault := task.fault(reply))
    ]
    return replies, faults


def _sizes(reply: Reply) -> str:
    return f"{reply.completion_tokens:,} tokens right after {reply.prompt_tokens:,}"


async def long_reply(client: CheckClient) -> list[CheckResult]:
    (short,), faults = await _count(client, [False])
    (long,), later = await _count(client, [False], long=True)
    return [verdict("long-reply", faults + later, f"{_sizes(short)}, and {_sizes(long)}")]


async def sampled(client: CheckClient) -> list[CheckResult]:
    if client.endpoint.extra_body.get("temperature") == 0:
        return [skipped("sampled", "--extra-body sets the temperature to 0")]
    (reply,), faults = await _count(client, [True])
    return [verdict("sampled", faults, _sizes(reply))]


async def batch(client: CheckClient, name: str, size: int, long: bool) -> list[CheckResult]:
    replies, faults = await _count(client, [bool(index % 2) for index in range(size)], long)
    if faults:
        return [verdict(name, [f"{len(faults)} of {size} wrong", faults[0]], "")]
    # One reply's end and the next one's start can arrive together, so overlap is judged midway.
    middles = [reply.times[len(reply.times) // 2] for reply in replies]
    at_once = max(sum(r.times[0] < moment < r.times[-1] for r in replies) for moment in middles)
    summary = f"{size} of {size} right after {replies[0].prompt_tokens:,} tokens"
    if at_once > 1:
        return [verdict(name, [], f"{summary}, {at_once} at once")]
    summary += ", but the server sent them one at a time"
    # The KV cache may hold only one long prompt.
    if long or str(client.flags.get("--max-num-seqs")) == "1":
        return [skipped(name, summary)]
    return [verdict(name, [summary, "go past any gateway, or pass --skip batch"], "")]


async def draft(client: CheckClient) -> list[CheckResult]:
    """Checks the draft's acceptance, since a broken draft still gives right text, only slowly."""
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
    reply = await client.ask([user(_DRAFT_TASK)], max_tokens=min(client.max_tokens, _DRAFT_TOKENS))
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

"""Long prompts: needles at nine depths, and two sessions that take turns."""

import random
from dataclasses import dataclass

from vllm_ds4_overlay.client import metrics, prompts
from vllm_ds4_overlay.client.check.base import (
    CheckClient,
    CheckResult,
    holds,
    skipped,
    verdict,
    wrong,
)
from vllm_ds4_overlay.client.endpoint import user

DEPTHS = (1, 3, 5, 10, 25, 50, 75, 90, 99)
_VAULTS = ("Aspen", "Birch", "Cedar", "Elm", "Hazel", "Larch", "Maple", "Oak", "Willow")
_ANSWER_TOKENS = 64
_UNCACHED_TAIL = 768  # vLLM keeps whole blocks of 256, and a draft gives up one more


def fact(vault: str, code: int) -> str:
    return f"The code of {vault} is {code}."


def spelled(code: int) -> str:
    """A pattern for a code, with or without a mark between its thousands."""
    return rf"{code // 1000}(?:[\s,.']|\{{,\}})?{code % 1000:03}"


def _question(vault: str) -> str:
    return f"What is the code of {vault}? Give only the number."


def codes(count: int) -> list[int]:
    return random.sample(range(100_000, 1_000_000), count)


async def needles(client: CheckClient) -> list[CheckResult]:
    hidden, max_tokens = codes(len(DEPTHS)), min(client.max_tokens, _ANSWER_TOKENS)
    facts = [fact(*pair) for pair in zip(_VAULTS, hidden, strict=True)]
    count = await client.filler_words(" ".join([*facts, _question(_VAULTS[-1])]), max_tokens)
    mark = prompts.nonce()
    words = prompts.filler(count, mark).split()
    for depth, sentence in reversed(list(zip(DEPTHS, facts, strict=True))):
        words.insert(count * depth // 100, sentence)
    haystack, missed, flaws = f"{mark}: {' '.join(words)}", [], []
    for depth, vault, code in zip(DEPTHS, _VAULTS, hidden, strict=True):
        reply = await client.ask([user(f"{haystack}\n\n{_question(vault)}")], max_tokens=max_tokens)
        if not holds(reply.content, spelled(code)):
            missed.append(f"{depth}%")
        elif found := wrong(reply, spelled(code)):
            flaws.append(f"at {depth}%, {found}")
    size = f"in {reply.prompt_tokens:,} tokens"
    faults = [f"missed at {', '.join(missed)} {size}"] if missed else []
    return [verdict("needles", faults + flaws[:1], f"{len(DEPTHS)} of {len(DEPTHS)} {size}")]


@dataclass
class _Session:
    messages: list[dict[str, str]]
    codes: dict[str, int]
    prompt_tokens: int = 0  # of its latest turn


async def sessions(client: CheckClient) -> list[CheckResult]:
    """Checks that two sessions recall their own codes. Each turn asks for one not yet said.

    Both sessions use the same names, so an answer from the wrong cache is a wrong answer.
    """
    vaults, max_tokens = _VAULTS[:3], min(client.max_tokens, _ANSWER_TOKENS)
    frame = " ".join([*(fact(vault, 999_999) for vault in vaults), _question(vaults[0])])
    count = await client.filler_words(frame, len(vaults) * (max_tokens + _ANSWER_TOKENS))
    by_name = {}
    for name in "AB":
        own, mark = dict(zip(vaults, codes(len(vaults)), strict=True)), prompts.nonce()
        facts = " ".join(fact(*pair) for pair in own.items())
        opening = f"{mark}: {facts}{prompts.filler(count, mark)}\n\n{_question(vaults[0])}"
        by_name[name] = _Session([user(opening)], own)
    faults, lost, reuse = [], [], []
    for turn, name in enumerate("ABABA"):
        session, vault, label = by_name[name], vaults[turn // 2], f"{name}{turn // 2 + 1}"
        if session.prompt_tokens:
            session.messages.append(user(_question(vault)))
        before = await metrics.read(client.endpoint)
        reply = await client.ask(session.messages, max_tokens=max_tokens)
        if fault := wrong(reply, spelled(session.codes[vault])):
            faults.append(f"{label}: {fault}")
        cached, known = reply.cached_tokens, session.prompt_tokens
        if cached is None:
            cached = (await metrics.fetch(client.endpoint)).cache_hits_since(before)
        if known and cached is not None:
            reuse.append(f"{label} reused {cached:,} of {reply.prompt_tokens:,}")
            if cached < max(known / 2, known - _UNCACHED_TAIL):
                lost.append(reuse[-1])
        session.messages.append(reply.as_message())
        session.prompt_tokens = reply.prompt_tokens
    cache = verdict("session-cache", lost, ", ".join(reuse))
    if not reuse:
        cache = skipped("session-cache", "the server does not report cached tokens")
    return [verdict("session-recall", faults, "5 of 5 turns right"), cache]

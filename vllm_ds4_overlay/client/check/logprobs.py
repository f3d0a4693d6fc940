"""Log-probabilities recorded from one server, and compared with another's.

Prompts are scored, so both servers see the same tokens whatever they would have chosen. Greedy
steps follow, because decode takes other kernels and another all-reduce than prefill. Where a
server leaves the recorded tokens, as it may at a near tie, it is put back on them and goes on.
"""

import math
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.files import write_new
from vllm_ds4_overlay.client import prompts, records
from vllm_ds4_overlay.client.check.base import SAMPLED, CheckClient, CheckResult, together, verdict
from vllm_ds4_overlay.client.records import Record
from vllm_ds4_overlay.client.reply import RequestError

TOLERANCE = 0.05
CEILING = 0.25  # three times the 0.08 by which sound kernels on an H200 differed from transformers
_NOISE_FACTOR = 2
_STRETCH, _STRETCH_FACTOR = 8, 5  # so few steps are noisier than the mean of all
_WILD = 3.0  # twenty times as likely, which is beyond rounding even at one token
_TOP, _STEPS = 5, 32
_PLAIN = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
TEXTS = (
    "The ferry left at dawn with forty passengers, two goats and a piano. By noon the wind had "
    "turned, and the captain, who distrusted forecasts, decided to",
    "def merge(left, right):\n    out = []\n    while left and right:\n"
    "        out.append((left if left[0] <= right[0] else right).pop(0))\n    return",
    "Le café ouvre à 7 h 30. Der Zug fährt um 8:15 ab. 图书馆九点开门。12 x 12 = 144, 13 x 13 =",
)
Top = dict[str, float]


class Scores(Record):
    tokens: list[str]
    top_logprobs: list[Top | None]  # the first token of a prompt has none
    prompt_positions: int = 0  # those that come from the prefill, the first new token included


class Passage(Record):
    text: str
    scored: bool  # a long prompt's logits would take gigabytes, so only its steps are kept
    steps: int
    scores: Scores

    @model_validator(mode="after")
    def _fits_its_steps(self) -> Self:
        scores = self.scores
        most = scores.prompt_positions - 1 + self.steps
        if not 0 < scores.prompt_positions <= len(scores.tokens) <= most:
            raise ValueError("its tokens do not match its steps")
        return self


class Recording(Record):
    format: Literal["vllm-ds4-logprobs"]
    version: Literal[1]
    model: str
    noise: dict[str, float]  # the recorded server against itself, in another batch
    passages: list[Passage] = Field(min_length=1)


class _ScoredChoice(Record):
    logprobs: Scores
    prompt_token_ids: list[int] | None = None


class _PromptUsage(Record):
    prompt_tokens: int


class _Completion(Record):
    choices: list[_ScoredChoice] = Field(min_length=1)
    usage: _PromptUsage


def read(path: Path) -> Recording:
    return records.validate(Recording, records.read_json(path), path, "from `check --record`")


async def _score(
    client: CheckClient, prompt: str | list[int], echo: bool, steps: int, **fields: Any
) -> tuple[Scores, list[int]]:
    """The scores, and the prompt's ids unless it is echoed: vLLM gives one or the other."""
    request = {"prompt": prompt, "echo": echo, "return_token_ids": not echo, "max_tokens": steps}
    request |= {"logprobs": _TOP, "return_tokens_as_token_ids": True, "ignore_eos": True}
    request |= {"temperature": 0, "cache_salt": prompts.nonce(), **_PLAIN, **fields}
    body = await client.endpoint.fetch("/v1/completions", request)
    try:
        completion = _Completion.model_validate_json(body)
    except ValidationError as error:
        raise RequestError("no finite log-probabilities in vLLM's format came back") from error
    choice, echoed = completion.choices[0], echo * completion.usage.prompt_tokens
    scores = choice.logprobs
    scores.prompt_positions = 1 + echoed
    whole = echoed + steps == len(scores.tokens) == len(scores.top_logprobs)
    if not (whole and all(scores.top_logprobs[echo:])):
        raise RequestError("the server left tokens or their log-probabilities out")
    if not (echo or choice.prompt_token_ids):
        raise RequestError("the server does not return a prompt's token ids")
    return scores, choice.prompt_token_ids or []


def _ids(tokens: Sequence[str]) -> list[int]:
    """The numbers in vLLM's names for tokens, such as "token_id:17"."""
    numbers = [int(found[0]) for token in tokens if (found := re.search(r"[0-9]+$", token))]
    if len(numbers) < len(tokens):
        raise RequestError("the server does not name tokens by their ids")
    return numbers


def _likeliest(top: Top) -> list[str]:
    """A row also holds the token that stands there, however unlikely that is."""
    return sorted(top, key=top.__getitem__, reverse=True)[:_TOP]


def _shortfall(token: str, top: Top, choices: int) -> float:
    """How far a token's log-probability is below those of the likeliest `choices`."""
    return top[_likeliest(top)[:choices][-1]] - top.get(token, -math.inf)


def distance(ours: Top, theirs: Top) -> float:
    """The mean difference in log-probability, weighted by how likely each token is.

    A token that is missing from a list is at most as likely as that list's fifth.
    """
    floors = [top[_likeliest(top)[-1]] for top in (ours, theirs)]
    weights, gaps = [], []
    for token in ours | theirs:
        a, b = ours.get(token), theirs.get(token)
        a = min(floors[0], theirs[token]) if a is None else a
        b = min(floors[1], a) if b is None else b
        weights.append(math.exp(min(0, max(a, b, -700))))
        gaps.append(abs(a - b))
    return statistics.fmean(gaps, weights)


@dataclass
class _Comparison:
    """One passage on a server, against its recording."""

    name: str
    steps: int
    gaps: dict[str, list[float]]  # the distance at each compared token, by phase
    wild_step: int | None = None

    def fault(self, limit: float) -> str | None:
        """Finds what would drown in the mean of all passages."""
        decode, most = self.gaps["decode"], _STRETCH_FACTOR * limit
        if self.wild_step:
            return f"{self.name} has nothing like the recorded token at step {self.wild_step}"
        if len(decode) < max(1, (self.steps - 1) // 2):
            return f"{self.name} gave only {len(decode)} of {self.steps} steps to judge decode by"
        starts = range(max(1, len(decode) - _STRETCH + 1))
        worst = max(statistics.median(decode[start : start + _STRETCH]) for start in starts)
        if worst > most:
            return f"{self.name} differs by {worst:.3f} in a run of steps (limit {most:.3f})"
        return None


async def _compare(client: CheckClient, passage: Passage, number: int) -> _Comparison:
    recorded, salt = passage.scores, prompts.nonce()
    known = recorded.prompt_positions - 1
    scores, prompt = await _score(
        client, passage.text, passage.scored, passage.steps, cache_salt=salt
    )
    if scores.tokens[: scores.prompt_positions - 1] != recorded.tokens[:known]:
        raise RequestError("the two servers tokenize differently, so they are not the same model")
    name = f"passage {number}" if passage.scored else "the long prompt"
    found = _Comparison(name, passage.steps, {"prefill": [], "decode": []})
    start = 0
    rows = zip(recorded.tokens, recorded.top_logprobs, strict=False)
    for position, (wanted, theirs) in enumerate(rows):
        token, ours = scores.tokens[position - start], scores.top_logprobs[position - start]
        if ours and theirs:
            phase = "prefill" if position - start < scores.prompt_positions else "decode"
            found.gaps[phase].append(gap := distance(ours, theirs))
            # Among many tokens that are about as likely, rounding alone may change all five.
            alien = gap > 2 * CEILING and set(_likeliest(ours)).isdisjoint(_likeliest(theirs))
            if position >= known and (alien or gap > _WILD or _shortfall(token, ours, 1) > CEILING):
                found.wild_step = position - known + 1
                break
        if token != wanted:
            start = position + 1
            if (left := known + passage.steps - start) < 2:  # the first would be no decode step
                break
            # The same salt lets the prefix cache spare the long prompt's prefill.
            ids = prompt + _ids(recorded.tokens[:start])
            scores, _ = await _score(client, ids, False, left, cache_salt=salt)
    return found


async def _compare_batch(client: CheckClient, passages: Sequence[Passage]) -> list[_Comparison]:
    """The long prompt is sent twice, so that two long prompts overlap."""
    numbered = list(enumerate(passages, 1))
    numbered += [(number, passage) for number, passage in numbered if not passage.scored]
    return await together(_compare(client, passage, number) for number, passage in numbered)


def _phases(found: Sequence[_Comparison]) -> Iterator[tuple[str, float, int]]:
    """Each phase with its mean distance, and the number of tokens behind that."""
    for phase in ("prefill", "decode"):
        if gaps := [gap for one in found for gap in one.gaps[phase]]:
            yield phase, statistics.fmean(gaps), len(gaps)


def _judge(label: str, found: Sequence[_Comparison], limit: float) -> tuple[str, list[str]]:
    """A summary, and the faults."""
    phases = list(_phases(found))
    parts = [f"{phase} differs by {mean:.3f} over {count} tokens" for phase, mean, count in phases]
    summary = f"{label}, {' and '.join(parts)}"
    faults = [f"{summary} (limit {limit:.3f})"] * any(mean > limit for _, mean, _ in phases)
    own = [f"{label}, {fault}" for one in found if (fault := one.fault(limit))]
    return summary, faults + own[:1]


async def _sampling_faults(client: CheckClient, passage: Passage) -> list[str]:
    """Samples among the five likeliest tokens, and has the server's prefill score the picks."""
    picked, prompt = await _score(client, passage.text, False, passage.steps, top_k=_TOP, **SAMPLED)
    scores, _ = await _score(client, prompt + _ids(picked.tokens), True, 1)
    rows = zip(picked.tokens, scores.top_logprobs[len(prompt) :], strict=False)
    strays = sum(not top or _shortfall(token, top, _TOP) > _WILD for token, top in rows)
    return [f"{strays} of {passage.steps} sampled tokens are far from the likeliest"] * bool(strays)


async def record(client: CheckClient, path: Path) -> list[CheckResult]:
    steps = min(client.max_tokens, _STEPS)
    long_text = f"{TEXTS[0]}{prompts.filler(await client.filler_words(TEXTS[0], steps), 'record')}"
    passages = []
    for text, scored in (*((text, True) for text in TEXTS), (long_text, False)):
        scores, _ = await _score(client, text, scored, steps)
        passages.append(Passage(text=text, scored=scored, steps=steps, scores=scores))
    batched = await _compare_batch(client, passages)
    summary, faults = _judge("against itself in a batch", batched, CEILING)
    if faults := faults + await _sampling_faults(client, passages[0]):
        return [verdict("record", [*faults, "nothing was saved"], "")]
    recording = Recording(
        format="vllm-ds4-logprobs",
        version=1,
        model=client.endpoint.model,
        noise={phase: mean for phase, mean, _ in _phases(batched)},
        passages=passages,
    )
    try:
        write_new(path, f"{recording.model_dump_json()}\n".encode())
    except OSError as error:
        return [verdict("record", [f"cannot save {path}: {error.strerror}"], "")]
    return [verdict("record", [], f"saved to {path}; {summary}")]


async def _require_context(client: CheckClient, recording: Recording, context: int) -> None:
    longest = max(recording.passages, key=lambda passage: len(passage.text))
    tokens = await client.endpoint.count_tokens(longest.text)
    if tokens < 0.95 * prompts.room(client.endpoint, context, longest.steps) - _STEPS:
        raise BadInputError(
            f"the recording's longest prompt has {tokens:,} tokens, not {context:,}: "
            "make a new one with --record and this --context"
        )


async def against(
    client: CheckClient, recording: Recording, tolerance: float | None, context: int | None
) -> list[CheckResult]:
    if context:
        await _require_context(client, recording, context)
    # Too few decode steps are compared to tell their noise from luck, so the phases share it.
    noise = max(recording.noise.values(), default=0)
    limit = tolerance or min(CEILING, max(TOLERANCE, _NOISE_FACTOR * noise))
    passages = recording.passages
    found = [await _compare(client, passage, n) for n, passage in enumerate(passages, 1)]
    summary, faults = _judge("alone", found, limit)
    if not faults:
        batched, faults = _judge("in a batch", await _compare_batch(client, passages), limit)
        summary += f"; {batched}"
    faults = faults or await _sampling_faults(client, passages[0])
    if faults and noise > CEILING:
        faults.append(f"the recorded server differed from itself by {noise:.3f}, so suspect it too")
    return [verdict("against", faults, f"{summary} (limit {limit:.3f})")]

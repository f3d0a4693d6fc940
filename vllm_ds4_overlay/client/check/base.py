"""What every check is given, and what it gives back."""

import asyncio
import re
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from vllm_ds4_overlay.client import prompts
from vllm_ds4_overlay.client.display import excerpt
from vllm_ds4_overlay.client.endpoint import SLOWEST_PREFILL_TOK_S, Endpoint, Messages
from vllm_ds4_overlay.client.records import Record
from vllm_ds4_overlay.client.reply import Reply

_MARKUP = re.compile("</?think>|</?tool_calls?>|DSML|<\N{FULLWIDTH VERTICAL LINE}")
# Control characters, broken UTF-8, and scripts that random tokens soon meet. Chinese is not among
# them, since a sound model sometimes reasons in it.
_JUNK = re.compile(r"[\x00-\x08\u0400-\u1cff\uac00-\ud7af\ufffd]")
_REPEATS = re.compile(r"(.{1,200}?)\1{9,}", re.DOTALL)
_LOOP_CHARACTERS, _RULE_CHARACTERS = 40, 160  # dashes and spaces may fill a line of sound text
_SHORT_ANSWER_CHARACTERS = 120  # the answer in a sentence, though the model is asked for less
_SILENCE_S = 600.0  # besides the prefill; a busy server is asked again for half of that
SAMPLED: dict[str, Any] = {"temperature": 1.0, "top_p": 0.95}  # as agents run the model


class CheckResult(Record):
    name: str
    status: Literal["pass", "fail", "skip"]
    detail: str


def verdict(name: str, faults: list[str], otherwise: str) -> CheckResult:
    if faults:
        return CheckResult(name=name, status="fail", detail="; ".join(faults))
    return CheckResult(name=name, status="pass", detail=otherwise)


def skipped(name: str, reason: str) -> CheckResult:
    return CheckResult(name=name, status="skip", detail=reason)


async def together[T](requests: Iterable[Awaitable[T]]) -> list[T]:
    """Runs requests at once. When one fails the rest end, so none runs into the next check."""
    tasks = [asyncio.ensure_future(request) for request in requests]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def thinking(on: bool) -> dict[str, Any]:
    effort = {"reasoning_effort": "low"} if on else {}
    return {"chat_template_kwargs": {"thinking": on, "enable_thinking": on} | effort}


def leaked_markup(reply: Reply) -> str | None:
    leaked = _MARKUP.search(reply.content)
    return f"markup in the content: {quote(reply.content)}" if leaked else None


def quote(text: str) -> str:
    return f'"{excerpt(text, 60)}"'


def holds(text: str, answer: str) -> bool:
    """Whether the pattern `answer` is in the text, and not as part of a longer word or number."""
    return bool(re.search(rf"(?<!\w)(?<!\d[.,])(?:{answer})(?!\w|[.,]\d)", text, re.IGNORECASE))


def garbled(reply: Reply, loop_characters: int = _LOOP_CHARACTERS) -> str | None:
    """What shows broken decoding in the reasoning or the content, whatever the question was."""
    for part, text in (("reasoning", reply.reasoning), ("reply", reply.content)):
        if junk := _JUNK.search(text):
            return f"the {part} holds junk: {quote(text[max(0, junk.start() - 20) :])}"
        for run in _REPEATS.finditer(text):
            is_rule = not re.search(r"[^\W_]", run[1])
            if len(run[0]) >= max(loop_characters, is_rule * _RULE_CHARACTERS):
                return f"the {part} loops: {quote(run[0])}"
    return None


def flaw(reply: Reply) -> str | None:
    """The first token comes from the prefill, so an answer can be right though decode is broken."""
    if not (found := garbled(reply)) and reply.finish_reason == "length":
        return (
            f"{quote(reply.content)} was cut off at the limit of {reply.completion_tokens} tokens"
        )
    return found


def wrong(reply: Reply, answer: str) -> str | None:
    """What is wrong with a reply that should hold the pattern `answer`, and little else."""
    is_right = holds(reply.content, answer) and len(reply.content) <= _SHORT_ANSWER_CHARACTERS
    return flaw(reply) or (None if is_right else quote(reply.content))


@dataclass(frozen=True)
class CheckClient:
    endpoint: Endpoint
    context: int
    max_tokens: int

    async def ask(self, messages: Messages, *, think: bool = False, **fields: Any) -> Reply:
        fields = {"temperature": 0, "max_tokens": self.max_tokens} | thinking(think) | fields
        tokens = sum(len(str(message["content"])) for message in messages) // 4  # roughly
        prefill_s = tokens / SLOWEST_PREFILL_TOK_S
        return await self.endpoint.chat_unless_silent(messages, _SILENCE_S, prefill_s, **fields)

    @property
    def flags(self) -> dict[str, Any]:
        """The flags that the server's profile gives vLLM, where a profile was named."""
        return dict((self.endpoint.profile or {}).get("flags", {}))

    async def filler_words(self, frame: str, later_tokens: int) -> int:
        """Brings a prompt that holds `frame` to the context, and leaves room for later turns."""
        sizer = await prompts.Sizer.measure(self.endpoint, frame, **thinking(False))
        return sizer.words(prompts.room(self.endpoint, self.context, later_tokens))

"""Short requests whose right reply is known: answers, tool calls and reasoning."""

import json
import re
from collections.abc import Callable
from typing import Any

from vllm_ds4_overlay.client.check.base import (
    CheckClient,
    CheckResult,
    flaw,
    holds,
    leaked_markup,
    quote,
    verdict,
    wrong,
)
from vllm_ds4_overlay.client.display import excerpt
from vllm_ds4_overlay.client.endpoint import user
from vllm_ds4_overlay.client.reply import Reply

PRODUCT = "What is 17 * 23?"
QUESTIONS = {
    PRODUCT: "391",
    "What is the capital of Australia?": "Canberra",
    "Which chemical element has the symbol W?": "tungsten|wolfram",
    "What does Python print for sum(range(10))?": "45",
    "Sort 31, 7, 19 and 2 in ascending order.": r"2\D+7\D+19\D+31",
}
_INTEGER = {"type": "integer"}
TOOL = {
    "type": "function",
    "function": {
        "name": "multiply",
        "description": "Multiplies two integers.",
        "parameters": {
            "type": "object",
            "properties": {"a": _INTEGER, "b": _INTEGER},
            "required": ["a", "b"],
        },
    },
}
LITERAL = "alpha <think> omega"
# Reasoning about PRODUCT, in English or Chinese, has one of these once it is past a few words.
_ON_TOPIC = re.compile(
    r"(?<!\d)(17|23|391)(?!\d)|multipl|product|arithmetic|math|calculat|comput|answer|乘|计算",
    re.IGNORECASE,
)
_FEW_WORDS, _LAST_WORDS = 20, 400  # characters; decoding may break after a sound beginning


async def answers(client: CheckClient) -> list[CheckResult]:
    faults = []
    for question, answer in QUESTIONS.items():
        reply = await client.ask([user(f"{question} Give only the answer.")])
        if fault := wrong(reply, answer):
            faults.append(f"{question} {fault}")
    return [verdict("answers", faults, f"{len(QUESTIONS)} of {len(QUESTIONS)} right")]


async def _both_ways(
    client: CheckClient, text: str, fault_of: Callable[[Reply], str | None], **fields: Any
) -> list[str]:
    """Asks for a whole reply and for a stream, which servers parse with different code."""
    faults = []
    for way, stream in (("whole", False), ("streamed", True)):
        reply = await client.ask([user(text)], stream=stream, **fields)
        if fault := flaw(reply) or fault_of(reply):
            faults.append(f"{way}: {fault}")
    return faults


async def tool_call(client: CheckClient, name: str, choice: str) -> list[CheckResult]:
    """With the choice "auto" no grammar guides the call, as none guides an agent's."""
    text = "Call multiply with a=17 and b=23."
    faults = await _both_ways(client, text, _tool_fault, tools=[TOOL], tool_choice=choice)
    return [verdict(name, faults, "structured, whole and streamed")]


def _tool_fault(reply: Reply) -> str | None:
    if leak := leaked_markup(reply):
        return leak
    if not reply.tool_calls:
        return f"no tool call, only {quote(reply.content)}"
    for call in reply.tool_calls.values():
        try:
            arguments = json.loads(call.arguments)
        except ValueError:
            arguments = None
        if (call.name, arguments) != ("multiply", {"a": 17, "b": 23}):
            return f"a wrong call, {excerpt(f'{call.name}({call.arguments})', 80)}"
    if reply.finish_reason != "tool_calls":
        return f"the finish reason is {reply.finish_reason}, not tool_calls"
    return None


async def reasoning(client: CheckClient) -> list[CheckResult]:
    faults = await _both_ways(client, PRODUCT, _reasoning_fault, think=True)
    return [verdict("reasoning", faults, "apart from the content, whole and streamed")]


def _reasoning_fault(reply: Reply) -> str | None:
    if leak := leaked_markup(reply):
        return leak
    if not reply.reasoning.strip():
        return "no reasoning came back; is --reasoning-parser set?"
    thought = reply.reasoning.strip()
    if len(thought) > _FEW_WORDS and not _ON_TOPIC.search(end := thought[-_LAST_WORDS:]):
        return f"the reasoning is not about the question: {quote(end)}"
    if not holds(reply.content, QUESTIONS[PRODUCT]):
        return f"the answer is not in the content: {quote(reply.content)}"
    return None


async def literal_think(client: CheckClient) -> list[CheckResult]:
    text = f"Reply with exactly this line and nothing else: {LITERAL}"
    faults = await _both_ways(client, text, _literal_fault, think=True)
    return [verdict("literal-think", faults, "a <think> in the answer stays in the answer")]


def _literal_fault(reply: Reply) -> str | None:
    if re.search(LITERAL.replace(" ", r"\s*"), reply.content) and "</think>" not in reply.content:
        return None
    if holds(reply.content, "alpha") and reply.reasoning.rstrip().endswith("omega"):
        fix = "serve with this version of vllm-ds4-overlay installed"
        return f'"{LITERAL}" lost its end to the reasoning: {quote(reply.content)} (fix: {fix})'
    return f'"{LITERAL}" came back as {quote(reply.content)}'

"""A scripted model that answers the checks rightly, or with one named fault."""

import json
import random
import re
from dataclasses import dataclass

_FACTS = {
    "17 * 23": "391",
    "Australia": "Canberra.",
    "symbol W": "Tungsten",
    "range(10)": "45",
    "ascending": "2, 7, 19, 31",
}
_SIEVE = """def primes(limit):
    struck = {m for n in range(2, limit) for m in range(n * n, limit, n)}
    return [n for n in range(2, limit) if n not in struck]
"""
_MARKUP = "<\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}tool_calls>"


def tokenize(text):
    return re.findall(r" ?[^\W\d]+|\d{1,3}|\s+|.", text)


def render(messages):
    turns = (f"<{m['role']}>{m.get('reasoning', '')}{m['content']}" for m in messages)
    return tokenize("You are a model." + "".join(turns) + "<assistant>")


def shared_tokens(a, b):
    differences = (n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))


@dataclass
class Answer:
    content: str = ""
    reasoning: str = ""
    arguments: str | None = None


def answer(body, fault, previous_prompt):
    """None for a request that only wants tokens."""
    question = str(body["messages"][-1]["content"])
    if body.get("tools"):
        return _call(body, fault)
    if span := re.search(r"Count from (\d+) to (\d+)", question):
        numbers = ", ".join(map(str, range(int(span[1]), int(span[2]) + 1)))
        return Answer(f"{numbers}\n{re.search(r'Aspen is (\d+)', question)[1]}")
    if "Give only the code" in question:
        return Answer(_SIEVE)
    if vault := re.search(r"What is the code of (\w+)", question):
        context = body["messages"][0]["content"]
        if fault == "sliding-window":
            context = context[len(context) // 8 :]
        elif fault == "swapped-sessions" and len(body["messages"]) > 1:
            context = previous_prompt
        code = re.search(rf"The code of {vault[1]} is (\d+)", context)
        return Answer(code[1] if code else "I do not know.")
    text = next((text for cue, text in _FACTS.items() if cue in question), None)
    if "exactly this line" in question:
        text = question.split(": ")[-1]
        text = text.split("<think>")[-1] if fault == "think-eats-text" else text
    if text is None:
        return None
    if fault == "wrong-answer":
        text = text.replace("45", "450")
    if not body.get("chat_template_kwargs", {}).get("thinking"):
        return Answer(text)
    if fault == "no-reasoning-parser":
        return Answer(f"Let me see.</think>{text}")
    if fault == "answer-in-reasoning" and body.get("stream"):
        return Answer(reasoning=f"Let me see. {text}")
    return Answer(text, "" if fault == "reasoning-dropped" else "Let me see.")


def _call(body, fault):
    arguments = json.dumps({"a": 17, "b": 23})
    if fault == "markup-in-stream" and body.get("stream"):
        return Answer(_MARKUP, arguments=arguments)
    if fault == "markup-when-whole" and not body.get("stream"):
        return Answer(_MARKUP, arguments=arguments)
    if fault == "no-auto-tools" and body["tool_choice"] == "auto":
        return Answer("multiply(17, 23)")
    return Answer(arguments=arguments[:-1] if fault == "cut-arguments" else arguments)


def completion(body, fault):
    """Log-probabilities that depend on the position alone."""
    prompt = body["prompt"]
    if isinstance(prompt, str):
        prompt = list(prompt) if fault == "other-tokenizer" else tokenize(prompt)
    else:
        prompt = [f"t{number}" for number in prompt]
    shown = prompt if body["echo"] else []
    tops = []
    for position in range(len(shown) + body["max_tokens"]):
        best = -random.Random(position).uniform(0.1, 4)
        shift = 0.3 * (fault == "skewed" or (fault == "skewed-decode" and position > len(shown)))
        if fault == "noisy":
            shift = random.uniform(-0.2, 0.2)
        if fault == "wrong-when-long" and len(prompt) > 500:
            shift = 1
        tops.append({f"t{n}": best - n - shift for n in range(5)})
    if fault == "nan":
        tops[-1]["t0"] = float("nan")
    if shown:
        tops[0] = None
    logprobs = {"tokens": shown + ["t0"] * body["max_tokens"], "top_logprobs": tops}
    choice = {"logprobs": logprobs, "prompt_token_ids": None if shown else [0] * len(prompt)}
    return {"choices": [choice], "usage": {"prompt_tokens": len(prompt)}}

"""Scripted servers whose faults depend on the request, the step, or what else is running."""

import random
from collections.abc import Callable
from dataclasses import dataclass

from aiohttp import web

from tests.support.bench import fake_model
from tests.support.bench.fake_server import FakeServer

FAST = {"ttft_s": 0, "tok_s": 1e6, "acceptance": (0.75, 0.5, 0.35)}


@dataclass
class Chatting(FakeServer):
    """`spoil` may change each streamed answer, and `refuse` may give a request an HTTP status."""

    spoil: Callable = lambda server, body, answer: None
    refuse: Callable = lambda server, path: None

    def _deltas(self, body, answer):
        if answer:
            self.spoil(self, body, answer)
        return super()._deltas(body, answer)

    def _refuse(self, request):
        if status := self.refuse(self, request.path):
            self.refusals.append(request.path)
            return web.Response(status=status, headers={"Retry-After": "0"})
        return None

    async def _chat(self, request):
        refusal = self._refuse(request)
        return await super()._chat(request) if refusal is None else refusal

    async def _metrics(self, request):
        refusal = self._refuse(request)
        return await super()._metrics(request) if refusal is None else refusal


@dataclass
class Step:
    """One generated token. `row` holds its log-probabilities by id."""

    index: int
    context: int
    batched: bool
    sampled: bool
    row: dict
    token: int | None = None  # by default the likeliest

    @property
    def long(self):
        return self.context > 500

    def garble(self):
        self.row = {random.randrange(10**6, 10**7): -0.5 - n for n in range(5)}

    def shift(self, by):
        self.row = {token: value - by for token, value in self.row.items()}

    def flip(self):
        """The two likeliest tokens change places, as rounding makes them do."""
        first, second, *_ = self.row
        self.row[first], self.row[second] = self.row[second], self.row[first]


def _row(ids):
    """It depends on every earlier token, and its two likeliest are nearly tied."""
    tokens = random.Random(hash(tuple(ids))).sample(range(1000), 5)
    return dict(zip(tokens, (-1, -1.01, -3, -4, -5), strict=True))


@dataclass
class Scoring(FakeServer):
    """Completions in vLLM's format, of a model that reads its context. `spoil` gets each step."""

    spoil: Callable[[Step], None] = lambda step: None

    async def _completions(self, request):
        body = await request.json()
        self.requests.append(body)
        prompt, batched = body["prompt"], False
        if isinstance(prompt, str):
            batched = FakeServer.batch is not None
            await self._await_batch()
            prompt = [sum(word.encode()) for word in fake_model.tokenize(prompt)]
        ids, rows = list(prompt), []
        if body["echo"]:
            rows = [None, *({ids[n]: -20} | _row(ids[:n]) for n in range(1, len(ids)))]
        for index in range(body["max_tokens"]):
            step = Step(index, len(ids), batched, body["temperature"] > 0, _row(ids))
            likeliest = next(iter(step.row))
            self.spoil(step)
            if step.token is None:
                step.token = max(step.row, key=step.row.get) if step.row else likeliest
            ids.append(step.token)
            rows.append(step.row and {step.token: -20} | step.row)
        logprobs = {
            "tokens": [f"token_id:{token}" for token in ids[-len(rows) :]],
            "top_logprobs": [row and {f"token_id:{t}": p for t, p in row.items()} for row in rows],
        }
        choice = {"logprobs": logprobs, "prompt_token_ids": None if body["echo"] else prompt}
        return web.json_response({"choices": [choice], "usage": {"prompt_tokens": len(prompt)}})

"""A loopback server of known timing that speaks vLLM's API, with faults to switch on."""

import asyncio
import contextlib
import json
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import psutil
from aiohttp import web

from tests.support.bench import fake_model

_OPENAI_FIELDS = {"model", "messages", "stream", "stream_options", "max_tokens", "temperature"}
_OPENAI_FIELDS |= {"top_p", "tools", "tool_choice", "include_usage", "role", "content"}
_ENVELOPE = '{"id":"chatcmpl-9a26ca307e3520e6","object":"chat.completion.chunk",'


@dataclass
class Timing:
    """When the server really wrote, which on a busy machine is not when it meant to."""

    received: float
    events: list[tuple[float, int]] = field(default_factory=list)


@dataclass
class FakeServer:
    model: str = "fake"
    max_model_len: int = 1 << 20
    ttft_s: float = 0.05
    prefill_tok_s: float = float("inf")
    tok_s: float = 500
    chunk: int = 5  # tokens in every event but the first
    first_chunk: int = 1
    slots: int = 1000
    vllm: bool = True  # has /tokenize, /metrics and running usage
    strict: bool = False  # refuses fields that OpenAI does not have
    key: str | None = None
    remote: bool = False
    acceptance: tuple[float, ...] = ()
    fault: str | None = None
    before_chat: Callable[["FakeServer", dict], None] = lambda server, body: None
    batch = None  # a barrier, while the client sends requests together

    async def _await_batch(self):
        if FakeServer.batch:
            await asyncio.wait_for(FakeServer.batch.wait(), 60)

    def __post_init__(self):
        self.requests, self.timings, self.seen, self.refusals = [], [], [[]], []
        self.counts, self.started = Counter(), time.time() - 3600
        self._socket = socket.create_server(("127.0.0.1", 0), backlog=2048)
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}"

    def __enter__(self):
        self._loop, self._stop = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=[self._serve()])
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()
        self._loop.close()

    async def _serve(self):
        self._slots = asyncio.Semaphore(self.slots)

        @web.middleware
        async def guard(request, handler):
            """The key guards every route, as a gateway's does."""
            if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
                self.refusals.append(request.path)
                return web.Response(status=401)
            return await handler(request)

        app = web.Application(client_max_size=1 << 28, middlewares=[guard])
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_post("/v1/completions", self._completions)
        if self.vllm:
            app.router.add_get("/metrics", self._metrics)
            app.router.add_post("/tokenize", self._tokenize)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.SockSite(runner, self._socket).start()
        await self._stop.wait()
        await runner.cleanup()

    async def _models(self, request):
        if self.fault == "loading":
            self.fault, self.ready = None, time.perf_counter()
            return web.Response(status=503)
        limit = {"max_model_len": self.max_model_len} if self.vllm else {}
        return web.json_response({"data": [{"id": self.model, **limit}]})

    async def _tokenize(self, request):
        if not (messages := (await request.json()).get("messages")):
            raise web.HTTPNotFound
        return web.json_response({"count": len(fake_model.render(messages))})

    async def _completions(self, request):
        return web.json_response(fake_model.completion(await request.json(), self.fault))

    async def _metrics(self, _):
        counts = self.counts
        lines = {
            "process_start_time_seconds": 1e9 if self.remote else psutil.Process().create_time(),
            "vllm:generation_tokens_created": self.started,
            "vllm:generation_tokens_total": counts["tokens"],
            "vllm:prefix_cache_hits_total": counts["hits"],
            "vllm:num_requests_running": counts["running"],
            "vllm:num_requests_waiting": counts["waiting"],
        }
        for position, share in enumerate(self.acceptance):
            name = f'vllm:spec_decode_num_accepted_tokens_per_pos_total{{position="{position}"}}'
            lines[name] = share * 20 * counts["events"]
            lines["vllm:spec_decode_num_drafts_total"] = 20 * counts["events"]
        return web.Response(text="".join(f"{name} {value}\n" for name, value in lines.items()))

    @contextlib.contextmanager
    def _counted(self, state):
        self.counts[state] += 1
        try:
            yield
        finally:
            self.counts[state] -= 1

    async def _chat(self, request):
        timing, body = Timing(time.perf_counter()), await request.json()
        names = {*body, *body.get("stream_options", ()), *(n for m in body["messages"] for n in m)}
        if self.strict and (unknown := names - _OPENAI_FIELDS):
            return web.Response(status=400, text=f"Unknown parameter: '{min(unknown)}'")
        self.requests.append(body)
        self.timings.append(timing)
        self.before_chat(self, body)
        if self.fault == "error":
            return web.Response(status=500, text="<script>alert(1)</script>\x1b[2J[bold]")
        await self._await_batch()
        with self._counted("waiting"):
            await self._slots.acquire()
        try:
            with self._counted("running"):
                return await self._generate(request, body, timing)
        finally:
            self._slots.release()

    def _cached(self, prompt):
        seen = self.seen[-1:] if self.fault == "one-session" else self.seen[-16:]
        cached = max(fake_model.shared_tokens(prompt, earlier) for earlier in seen)
        self.seen.append(prompt)
        return len(prompt) - 1 if self.fault == "cached" else min(cached, len(prompt) - 1)

    async def _generate(self, request, body, timing):
        prompt = fake_model.render(body["messages"])[: 512 if self.fault == "truncates" else None]
        answer = fake_model.answer(body, self.fault, "".join(self.seen[-1]))
        cached = self._cached(prompt)
        self.counts["hits"] += cached
        usage = {"prompt_tokens": len(prompt), "completion_tokens": 0}
        details = {"prompt_tokens_details": {"cached_tokens": cached}}
        if self.fault == "no-details":
            details = {}
        reason = "tool_calls" if answer and answer.arguments else "stop" if answer else "length"
        reason = "length" if self.fault == "never-stops" else reason
        if not body.get("stream"):
            message = {"content": answer.content, "reasoning": answer.reasoning}
            if answer.arguments:
                function = {"name": "multiply", "arguments": answer.arguments}
                message["tool_calls"] = [{"function": function}]
            choice = {"message": message, "finish_reason": reason}
            return web.json_response({"choices": [choice], "usage": usage | details})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        running = self.vllm and body["stream_options"].get("continuous_usage_stats")
        held, buffering = [], self.fault == "buffered"

        async def send(choices, more):
            event = {"created": time.perf_counter(), "model": self.model, "choices": choices}
            data = json.dumps(event | more)
            held.append(f"data: {_ENVELOPE}{data[1:]}\n\n".encode())
            if not buffering:
                await response.write(held.pop())

        def choice(delta, finish=None):
            return [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}]

        await send(
            choice({"role": "assistant", "content": ""}), {"usage": usage} if running else {}
        )
        due = time.perf_counter() + self.ttft_s + (len(prompt) - cached) / self.prefill_tok_s
        tok_s, fault = self.tok_s, self.fault
        for index, (delta, tokens) in enumerate(self._deltas(body, answer)):
            due += tokens / tok_s if index else 0
            await asyncio.sleep(3600 if self.fault == "frozen" else due - time.perf_counter())
            if not index:  # a late start is not made up for with a burst
                due = time.perf_counter()
            if index == 2 and fault == "error-event":
                await send([], {"error": {"message": f"EngineDeadError for key {self.key}"}})
            if index == 2 and fault == "cut":
                return response
            usage["completion_tokens"] += tokens
            self.counts["tokens"] += tokens
            self.counts["events"] += 1
            timing.events.append((time.perf_counter(), usage["completion_tokens"]))
            await send(choice(delta), {"usage": usage} if running else {})
        await send(choice({}, reason), {"usage": usage} if running else {})
        if fault != "no-usage":
            await send([], {"usage": usage | details})
        await response.write(b"".join(held) + b"data: [DONE]\n\n")
        return response

    def _deltas(self, body, answer):
        if answer:
            yield from (({"reasoning": letter}, 1) for letter in answer.reasoning)
            yield from (({"content": letter}, 1) for letter in answer.content)
            for index, letter in enumerate(answer.arguments or ""):
                function = {"arguments": letter} | ({} if index else {"name": "multiply"})
                yield {"tool_calls": [{"index": 0, "function": function}]}, 1
            return
        wanted, done = body.get("max_tokens") or body["max_completion_tokens"], 0
        while done < wanted:
            tokens = min(self.chunk if done else self.first_chunk, wanted - done)
            yield {"reasoning" if done < wanted / 2 else "content": " word" * tokens}, tokens
            done += tokens

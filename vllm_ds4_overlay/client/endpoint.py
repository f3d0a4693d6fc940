"""The server's HTTP API."""

import asyncio
import contextlib
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from vllm_ds4_overlay.base.errors import BadInputError, Ds4Error
from vllm_ds4_overlay.base.secrets import redact
from vllm_ds4_overlay.base.values import split_url
from vllm_ds4_overlay.client.display import Progress, excerpt
from vllm_ds4_overlay.client.exchange import exchange
from vllm_ds4_overlay.client.reply import Reply, RequestError

Messages = Sequence[Mapping[str, Any]]

_CHAT = "/v1/chat/completions"
_QUICK_S = 30
SLOWEST_PREFILL_TOK_S = 20
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 30.0
# Fields beyond OpenAI's. One that a server names in a refusal is not sent to it again.
_EXTENSIONS = {
    *("continuous_usage_stats", "ignore_eos", "top_k", "min_p", "repetition_penalty"),
    *("chat_template_kwargs", "reasoning", "reasoning_content"),
}


def base_url(text: str) -> str:
    with contextlib.suppress(ValueError):
        url = split_url(text)
        if not (url.username or url.query or url.fragment):
            return url.geturl().rstrip("/").removesuffix(_CHAT).removesuffix("/v1")
    raise BadInputError("--url must look like http://localhost:8000; a key goes in --api-key")


def user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


class StalledError(RequestError):
    def __init__(self, what: str, seconds: float) -> None:
        super().__init__(f"{what} stayed silent for {seconds:.0f} s")


class _Model(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


@dataclass
class Endpoint:
    """Where the server is, what every request to it carries, and what is learnt of it."""

    url: str
    model: str  # if empty, the first that it serves
    api_key: str = field(repr=False)
    extra_body: Mapping[str, Any] = field(repr=False)
    wait_s: float
    timeout_s: float
    profile: Mapping[str, Any] | None = field(repr=False)
    secrets: Sequence[str] = field(repr=False)  # the key, and all else to hide
    max_model_len: int | None = None
    was_starting: bool = False
    refused: set[str] = field(default_factory=set)
    patience_s: float = 0  # how long a busy server is asked again; a benchmark never does so

    def at_most(self, tokens: int, share: float = 1) -> int:
        """A default length, or this share of the server's longest sequence if that is less."""
        return min(tokens, int(share * self.max_model_len)) if self.max_model_len else tokens

    @contextlib.contextmanager
    def _hiding_the_key(self) -> Iterator[None]:
        """Hides the key in errors, since gateways quote it and errors go into published files."""
        try:
            yield
        except RequestError as error:
            error.said = redact(error.said, self.secrets)
            raise

    async def _send(self, path: str, body: bytes | None, consume: Callable[[bytes], None]) -> None:
        pause, waited = _FIRST_PAUSE_S, 0.0
        while True:
            try:
                return await self._send_once(path, body, consume)
            except RequestError as error:
                # vLLM answers 503 to a request for which its queue has no room.
                if not (error.status == 429 or (error.status == 503 and body)):
                    raise
                if waited >= self.patience_s:
                    self.patience_s = 0  # or every later request would wait as long
                    raise
            await asyncio.sleep(pause)
            pause, waited = min(2 * pause, _LONGEST_PAUSE_S), waited + pause

    async def _send_once(
        self, path: str, body: bytes | None, consume: Callable[[bytes], None]
    ) -> None:
        key, limit_s = self.api_key, self.timeout_s if body else _QUICK_S
        headers = {"Accept-Encoding": "identity"}  # a compressor would hold events back
        if key:
            headers["Authorization"] = f"Bearer {key}"
        with self._hiding_the_key():
            try:
                async with asyncio.timeout(limit_s):
                    status, said = await exchange(self.url + path, headers, body, consume)
            except OSError as error:
                raise RequestError(f"{path} failed", said=str(error) or "timed out") from error
            if status != 200:
                raise RequestError(f"{path} answered {status}", status, said)

    async def fetch(self, path: str, body: Mapping[str, Any] | None = None) -> bytes:
        encoded = None if body is None else msgspec.json.encode({"model": self.model, **body})
        answer = bytearray()
        await self._send(path, encoded, answer.extend)
        return bytes(answer)

    async def optional(self, path: str, key: str, body: Mapping[str, Any] | None = None) -> Any:
        """One field from an endpoint that only some servers have, or None."""
        try:
            return msgspec.json.decode(await self.fetch(path, body), type=dict).get(key)
        except (RequestError, msgspec.DecodeError):
            return None

    async def chat(
        self, messages: Messages, *, into: Reply | None = None, stream: bool = True, **fields: Any
    ) -> Reply:
        """Sends a chat. With `into`, the caller sees the reply grow, and keeps it on a failure."""
        reply, whole = into or Reply(), bytearray()
        body, extensions = self._chat_body(messages, stream, fields)
        reply.sent = time.perf_counter()
        try:
            await self._send(_CHAT, body, reply.feed if stream else whole.extend)
        except RequestError as error:
            named = extensions & set(re.findall(r"\w+", str(error)))
            if error.status not in (400, 422) or not named:
                raise
            self.refused |= named
            return await self.chat(messages, into=reply, stream=stream, **fields)
        with self._hiding_the_key():
            if stream:
                reply.feed(b"\n")
            else:
                reply.add(bytes(whole), time.perf_counter())
        reply.require_complete()
        return reply

    async def chat_unless_silent(
        self, messages: Messages, silence_s: float, prefill_s: float, **fields: Any
    ) -> Reply:
        """Gives a chat up when it stalls. Before its first token it has `prefill_s` more."""
        reply = Reply(sent=time.perf_counter())
        request = asyncio.create_task(self.chat(messages, into=reply, **fields))
        try:
            while not request.done():
                silent_s = time.perf_counter() - (reply.times[-1] if reply.times else reply.sent)
                if silent_s > silence_s + (0 if reply.times else prefill_s):
                    raise StalledError("the reply", silent_s)
                await asyncio.wait([request], timeout=min(1, silence_s))
            return request.result()
        finally:
            request.cancel()

    def _chat_body(
        self, messages: Messages, stream: bool, fields: Mapping[str, Any]
    ) -> tuple[bytes, set[str]]:
        """The request's body, and the extensions that it uses."""
        used: set[str] = set()

        def accepted(part: Mapping[str, Any]) -> dict[str, Any]:
            kept = {name: value for name, value in part.items() if name not in self.refused}
            used.update(_EXTENSIONS.intersection(kept))
            return kept

        body = {"model": self.model, "messages": list(map(accepted, messages)), **accepted(fields)}
        if stream:
            usage = accepted({"include_usage": True, "continuous_usage_stats": True})
            body |= {"stream": True, "stream_options": usage}
        return msgspec.json.encode(body | dict(self.extra_body)), used

    async def count_tokens(self, text: str, **fields: Any) -> int:
        """Counts the tokens of a one-message chat, template included."""
        request = {"messages": [user(text)], **fields, **self.extra_body}
        if isinstance(count := await self.optional("/tokenize", "count", request), int):
            return count
        return (await self.chat([user(text)], max_tokens=1, **fields)).prompt_tokens

    async def wait_until_ready(self, progress: Progress) -> None:
        url, deadline = self.url, time.monotonic() + self.wait_s
        while True:
            try:
                return self._choose_model(await self.fetch("/v1/models"))
            except RequestError as error:
                if error.status in (401, 403):
                    raise BadInputError(f"{url} {self._key_advice()}") from error
                if error.status and error.status < 500 and error.status != 429:
                    raise BadInputError(f"{url} is not an OpenAI API: {error}") from error
                if time.monotonic() >= deadline:
                    raise Ds4Error(
                        f"{url} is not ready: {error}\n"
                        "Check --url, or give a server that is starting more time with --wait."
                    ) from error
            if not self.was_starting:
                progress.say(f"Waiting up to {self.wait_s:g} s for {url}")
            self.was_starting = True
            await asyncio.sleep(0.5)

    def _key_advice(self) -> str:
        if not self.api_key:
            return "wants a key: set VLLM_API_KEY"
        if self.profile is None:
            return "rejected the key: give the right one with --api-key, or else in VLLM_API_KEY"
        return (
            "rejected the key. It may have started with an older one than the profile's.\n"
            "Run `vllm-ds4 restart`, or give the running server's key with --api-key."
        )

    def _choose_model(self, listing: bytes) -> None:
        try:
            models = msgspec.json.decode(listing, type=_Models).data
        except msgspec.DecodeError as error:
            raise BadInputError(f"{self.url}/v1/models is not a list of models") from error
        chosen = next((m for m in models if self.model in ("", m.id)), None)
        if chosen is None:
            served = excerpt(", ".join(model.id for model in models)) or "nothing"
            raise BadInputError(f"the server serves {served}: name one of its models with --model")
        self.model, self.max_model_len = chosen.id, chosen.max_model_len

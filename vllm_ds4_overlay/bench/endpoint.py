"""The server's HTTP API."""

import asyncio
import contextlib
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import msgspec

from vllm_ds4_overlay.bench.display import Progress, excerpt
from vllm_ds4_overlay.bench.exchange import StatusError, exchange
from vllm_ds4_overlay.bench.reply import Reply, RequestError
from vllm_ds4_overlay.errors import BadInputError, Ds4Error
from vllm_ds4_overlay.launch.secrets import redact

Messages = Sequence[Mapping[str, Any]]

_CHAT = "/v1/chat/completions"
_QUICK_S = 30
# Fields beyond OpenAI's. One that a server names in a refusal is not sent to it again.
_EXTENSIONS = {
    *("continuous_usage_stats", "ignore_eos", "top_k", "min_p", "repetition_penalty"),
    *("chat_template_kwargs", "reasoning", "reasoning_content"),
}


@dataclass(frozen=True)
class Target:
    """Where the server is, and what every request to it carries."""

    url: str
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    extra_body: Mapping[str, Any] = field(default_factory=dict)
    wait_s: float = 0
    timeout_s: float = 4 * 3600  # a cold prefill of half a million tokens has taken two hours
    profile: Mapping[str, Any] | None = None
    secrets: Sequence[str] = field(default=(), repr=False)  # the key, and all else to hide


def base_url(text: str) -> str:
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        usable = url.scheme in ("http", "https") and url.hostname and url.port != 0
        url.netloc.encode("idna")
    except ValueError:
        usable = False
    if not usable or url.username or url.query or url.fragment:
        raise BadInputError("--url must look like http://localhost:8000; a key goes in --api-key")
    return url.geturl().rstrip("/").removesuffix(_CHAT).removesuffix("/v1")


def user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


class _Model(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


@dataclass
class Endpoint:
    target: Target
    model: str = ""
    max_model_len: int | None = None
    was_starting: bool = False
    refused: set[str] = field(default_factory=set)

    @contextlib.contextmanager
    def _hiding_the_key(self) -> Iterator[None]:
        """Gateways quote it in their errors, and errors go into files that people send in."""
        try:
            yield
        except RequestError as error:
            error.said = redact(error.said, self.target.secrets)
            raise

    async def _send(self, path: str, body: bytes | None, consume: Callable[[bytes], None]) -> None:
        key, limit_s = self.target.api_key, self.target.timeout_s if body else _QUICK_S
        headers = {"Accept-Encoding": "identity"}  # a compressor would hold events back
        if key:
            headers["Authorization"] = f"Bearer {key}"
        with self._hiding_the_key():
            try:
                async with asyncio.timeout(limit_s):
                    await exchange(self.target.url + path, headers, body, consume)
            except StatusError as error:
                status = error.status
                raise RequestError(f"{path} answered {status}", status, error.text) from error
            except OSError as error:
                raise RequestError(f"{path} failed", said=str(error) or "timed out") from error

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
        """`into` lets the caller watch the reply grow, and keep it after a failure."""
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

    def _chat_body(
        self, messages: Messages, stream: bool, fields: Mapping[str, Any]
    ) -> tuple[bytes, set[str]]:
        """Also returns the extensions that it uses."""
        used: set[str] = set()

        def accepted(part: Mapping[str, Any]) -> dict[str, Any]:
            kept = {name: value for name, value in part.items() if name not in self.refused}
            used.update(_EXTENSIONS.intersection(kept))
            return kept

        body = {"model": self.model, "messages": list(map(accepted, messages)), **accepted(fields)}
        if stream:
            usage = accepted({"include_usage": True, "continuous_usage_stats": True})
            body |= {"stream": True, "stream_options": usage}
        return msgspec.json.encode(body | dict(self.target.extra_body)), used

    async def count_tokens(self, text: str, **fields: Any) -> int:
        """Of a one-message chat, template included."""
        request = {"messages": [user(text)], **fields, **self.target.extra_body}
        if isinstance(count := await self.optional("/tokenize", "count", request), int):
            return count
        return (await self.chat([user(text)], max_tokens=1, **fields)).prompt_tokens

    async def wait_until_ready(self, progress: Progress) -> None:
        url, deadline = self.target.url, time.monotonic() + self.target.wait_s
        while True:
            try:
                return self._choose_model(await self.fetch("/v1/models"))
            except RequestError as error:
                if error.status in (401, 403):
                    raise BadInputError(f"{url} wants a valid key: set VLLM_API_KEY") from error
                if error.status and error.status < 500:
                    raise BadInputError(f"{url} is not an OpenAI API: {error}") from error
                if time.monotonic() >= deadline:
                    raise Ds4Error(
                        f"{url} is not ready: {error}\n"
                        "Check --url, or give a server that is starting more time with --wait."
                    ) from error
            if not self.was_starting:
                progress.say(f"Waiting up to {self.target.wait_s:g} s for {url}")
            self.was_starting = True
            await asyncio.sleep(0.5)

    def _choose_model(self, listing: bytes) -> None:
        try:
            models = msgspec.json.decode(listing, type=_Models).data
        except msgspec.DecodeError as error:
            raise BadInputError(f"{self.target.url}/v1/models is not a list of models") from error
        chosen = next((m for m in models if self.target.model in (None, m.id)), None)
        if chosen is None:
            served = excerpt(", ".join(model.id for model in models)) or "nothing"
            raise BadInputError(f"the server serves {served}: name one of its models with --model")
        self.model, self.max_model_len = chosen.id, chosen.max_model_len

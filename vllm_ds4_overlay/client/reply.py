"""A chat reply, assembled from server-sent events and timed as they arrive."""

import bisect
import time
from dataclasses import dataclass, field
from typing import Any

import msgspec

from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.client.display import excerpt


class RequestError(Ds4Error):
    """A failed request. `said` is the server's text, kept whole so that a key can be hidden."""

    def __init__(self, message: str, status: int | None = None, said: str = "") -> None:
        super().__init__(message)
        self.status, self.said = status, said

    def __str__(self) -> str:
        return super().__str__() + (f": {excerpt(self.said)}" if self.said else "")


# Typed decoding skips every field that is not named here, which is most of each event.
class _Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: str | None = None


class _ToolCall(msgspec.Struct, gc=False):
    index: int | None = None
    function: _Function | None = None


class _Message(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Message | None = None
    message: _Message | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _PromptDetails | None = None


class _Event(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Event).decode


@dataclass
class ToolCall:
    name: str = ""
    arguments: str = ""


@dataclass(slots=True)
class Reply:
    sent: float = 0.0
    ended: float | None = None  # when the finish reason arrived
    finish_reason: str | None = None
    times: list[float] = field(default_factory=list)  # of each output event
    totals: list[int] = field(default_factory=list)  # the usage count at each, where one was sent
    sizes: list[int] = field(default_factory=list)  # the bytes of text at each that had no count
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int | None = None
    tool_calls: dict[int, ToolCall] = field(default_factory=dict)
    _content: list[str] = field(default_factory=list)
    _reasoning: list[str] = field(default_factory=list)
    _unfinished_line: bytes = b""

    def feed(self, data: bytes) -> None:
        now = time.perf_counter()
        lines = (self._unfinished_line + data).split(b"\n")
        self._unfinished_line = lines.pop()
        for line in lines:
            if line and line.startswith(b"data:"):
                self.add(line[5:], now)

    def add(self, document: bytes, now: float) -> None:
        """Takes in one event of a stream, or a whole reply."""
        try:
            event = _decode(document)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            if document.strip() in (b"[DONE]", b""):
                return
            text = document.decode(errors="replace")
            raise RequestError("the reply is not a chat completion", said=text) from error
        if event.error:
            raise RequestError("the server reported an error", said=str(event.error))
        usage, is_output, message = event.usage, False, None
        if usage and not usage.prompt_tokens:  # a placeholder until the last event
            usage = None
        if event.choices:
            choice = event.choices[0]
            if message := choice.delta or choice.message:
                is_output = self._add_text(message)
            if choice.finish_reason:
                self.finish_reason, self.ended = choice.finish_reason, now
            if usage and self.prompt_tokens and usage.completion_tokens > self.completion_tokens:
                is_output = True  # a running count has moved: these tokens have no text
        if usage:
            self.prompt_tokens = usage.prompt_tokens
            self.completion_tokens = usage.completion_tokens
            if usage.prompt_tokens_details:
                self.cached_tokens = usage.prompt_tokens_details.cached_tokens
        if is_output:
            self.times.append(now)
            if usage:
                self.totals.append(usage.completion_tokens)
            elif message:
                parts = (message.content, message.reasoning or message.reasoning_content)
                self.sizes.append(len("".join(filter(None, parts)).encode()))

    def _add_text(self, message: _Message) -> bool:
        if message.content:
            self._content.append(message.content)
        if reasoning := message.reasoning or message.reasoning_content:
            self._reasoning.append(reasoning)
        if message.tool_calls:
            for place, part in enumerate(message.tool_calls):
                index = place if part.index is None else part.index
                call = self.tool_calls.setdefault(index, ToolCall())
                if part.function:
                    call.name += part.function.name or ""
                    call.arguments += part.function.arguments or ""
        return bool(message.content or reasoning or message.tool_calls)

    def require_complete(self) -> None:
        if self.finish_reason in (None, "abort", "error"):
            raise RequestError(f"the reply broke off (finish reason: {self.finish_reason})")
        if not self.prompt_tokens:
            raise RequestError("the server reported no usage, and chunks are not tokens")

    @property
    def content(self) -> str:
        return "".join(self._content)

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

    @property
    def counts_as_it_goes(self) -> bool:
        return len(self.totals) == len(self.times)

    @property
    def ttft_s(self) -> float | None:
        first = self.times[0] if self.times else self.ended
        return None if first is None else first - self.sent

    @property
    def decode_tok_s(self) -> float | None:
        """The decode rate without the first token, which belongs to the time to first token."""
        if not self.times or self.times[-1] == self.times[0] or self.completion_tokens < 2:
            return None
        return (self.completion_tokens - 1) / (self.times[-1] - self.times[0])

    def total_at_event(self, index: int) -> float:
        """The tokens up to an event. Without a running count, the final one is spread evenly."""
        if self.counts_as_it_goes:
            return self.totals[index]
        if len(self.times) == 1:
            return self.completion_tokens
        return 1 + (self.completion_tokens - 1) * index / (len(self.times) - 1)

    def tokens_by(self, moment: float) -> float:
        """The tokens up to a moment, interpolated so that no window gains or loses a chunk."""
        after = bisect.bisect_right(self.times, moment)
        if after == 0:
            return 0
        low = self.total_at_event(after - 1)
        if after == len(self.times):
            return low
        share = (moment - self.times[after - 1]) / (self.times[after] - self.times[after - 1])
        return low + share * (self.total_at_event(after) - low)

    def as_message(self) -> dict[str, str]:
        """The reply as history. Its reasoning has two names, since servers take different ones."""
        names = ("reasoning", "reasoning_content") if self._reasoning else ()
        return {"role": "assistant", "content": self.content} | dict.fromkeys(names, self.reasoning)

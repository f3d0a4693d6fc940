"""A number of streams kept running at once."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm_ds4_overlay.client.bench.run import SLOWER
from vllm_ds4_overlay.client.endpoint import Endpoint, StalledError, user
from vllm_ds4_overlay.client.reply import Reply, RequestError

_MANY_STREAMS, _TICK_S = 32, 0.002
_PAUSED_S = 2.0  # a stream that is silent this long, while others run, was preempted or hangs


@dataclass
class Load:
    patience_s: float
    primed_s: float = 0  # how long the shared prefix took to prefill
    tasks: list[asyncio.Task[None]] = field(default_factory=list)  # by stream
    replies: list[Reply] = field(default_factory=list)
    open: dict[int, Reply] = field(default_factory=dict)  # by stream
    served: set[int] = field(default_factory=set)  # the streams that have finished a request
    failure: RequestError | None = None
    closing: bool = False

    @property
    def producing(self) -> int:
        return sum(bool(reply.times) for reply in self.open.values())

    @property
    def reached(self) -> int:
        """The streams that are past their first prefill."""
        return len(self.served | {stream for stream, reply in self.open.items() if reply.times})

    async def pause(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        if self.failure:
            raise self.failure

    def require_life(self, streams: int, since: float) -> None:
        """Raises if these streams have been silent for longer than their prefills can explain."""
        waits = [reply.times[0] - reply.sent for reply in self.replies if reply.times]
        # Those in their first prefill may be sharing the GPUs.
        prefills = SLOWER + max(0, len(self.open) - self.reached)
        silent_s = time.perf_counter() - since
        if silent_s > self.patience_s + prefills * max([self.primed_s, *waits]):
            raise StalledError(f"{streams} stream{'s' * (streams > 1)}", silent_s)

    async def close_window(self, end: float, queued: bool) -> None:
        """Waits for what places the window's end: each stream's next count, or its only one.

        If a stream is silent, the others make room for it. One that was preempted then resumes,
        and one that hangs does not. Those that have not begun are excused if they may be `queued`.
        """
        self.closing = True

        def is_awaited(reply: Reply) -> bool:
            if not reply.times:
                return not queued
            return reply.times[0] < end and (reply.times[-1] < end or not reply.counts_as_it_goes)

        while awaited := {stream for stream, reply in self.open.items() if is_awaited(reply)}:
            if time.perf_counter() - end > _PAUSED_S:
                for stream in self.open.keys() - awaited:
                    self.tasks[stream].cancel()
                latest = max(reply.times[-1] if reply.times else end for reply in self.replies)
                self.require_life(len(awaited), max(end, latest))
            await self.pause(0.01)
        await self.pause(0)

    async def keep(
        self, endpoint: Endpoint, stream: int, prompt: str, fields: Mapping[str, Any]
    ) -> None:
        try:
            while not self.closing:
                self.open[stream] = reply = Reply()
                self.replies.append(reply)
                await endpoint.chat([user(prompt)], into=reply, **fields)
                self.served.add(stream)
        except RequestError as error:
            self.failure = error
        finally:
            self.open.pop(stream, None)


async def _read_in_ticks() -> None:
    """Blocks the loop on purpose: waking costs more than reading, so each waking reads many events.

    That spares a core which the server may share, and moves a timestamp by a tick at most.
    """
    while True:
        time.sleep(_TICK_S)
        await asyncio.sleep(0)


@contextlib.asynccontextmanager
async def sustained(
    load: Load, endpoint: Endpoint, prompts: Sequence[str], fields: Mapping[str, Any]
) -> AsyncIterator[None]:
    load.tasks = tasks = [
        asyncio.create_task(load.keep(endpoint, stream, prompt, fields))
        for stream, prompt in enumerate(prompts)
    ]
    if len(prompts) >= _MANY_STREAMS:
        tasks.append(asyncio.create_task(_read_in_ticks()))
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        for task in tasks:
            if not task.cancelled():
                task.result()  # a bug of ours must not pass for a slow stream

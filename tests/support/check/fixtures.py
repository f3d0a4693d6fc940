import asyncio
import contextlib
import re

import pytest

from tests.support.bench.fake_server import FakeServer
from vllm_ds4_overlay.client.check import base, decoding, logprobs
from vllm_ds4_overlay.client.reply import Reply


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture(autouse=True)
def _whatever_the_load(monkeypatch):
    """Whether replies overlap is the scripted server's doing, and not this machine's.

    The server starts a batch once all of it has arrived, and an event is timed when it was written.
    """
    add = Reply.add

    async def together(requests):
        FakeServer.batch = asyncio.Barrier(len(requests := list(requests)))
        try:
            return await base.together(requests)
        finally:
            FakeServer.batch = None

    def add_as_written(reply, document, now):
        written = re.search(rb'"created": ([\d.]+)', document)
        add(reply, document, float(written[1]) if written else now)

    monkeypatch.setattr(decoding, "together", together)
    monkeypatch.setattr(logprobs, "together", together)
    monkeypatch.setattr(Reply, "add", add_as_written)

import contextlib
import signal

import pytest

from tests.support.bench.fake_server import FakeServer
from vllm_ds4_overlay.client.bench import outliers, rates


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    handlers = {stop: signal.getsignal(stop) for stop in (signal.SIGTERM, signal.SIGHUP)}
    yield
    for stop, handler in handlers.items():
        signal.signal(stop, handler)


@pytest.fixture
def serve(monkeypatch):
    # A stall of the test machine must not reject a sample. These rules' own tests set them back.
    monkeypatch.setattr(outliers, "FACTOR", 1000)
    monkeypatch.setattr(rates, "_MOST_UNTIMED", 1)
    with contextlib.ExitStack() as stack:
        yield lambda kind=FakeServer, **settings: stack.enter_context(kind(**settings))

import contextlib
import signal

import pytest

from tests.bench.fake_server import FakeServer


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(FakeServer(**settings))

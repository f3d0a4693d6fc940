from contextlib import ExitStack, contextmanager
from functools import cache
from unittest.mock import patch

import pytest

from tests.support.serve.preloaded import Preloaded
from vllm_ds4_overlay.lab.demo.server import Server, launch

_preloaded = cache(Preloaded)  # one for the whole run, whichever conftest.py imports `serve`


@pytest.fixture(scope="session")
def serve():
    """`launch`, but it is quicker, waits until the server is ready, and shows its log."""

    @contextmanager
    def serve(*arguments, **options):
        with ExitStack() as stack:
            with patch.object(Server, "start", _preloaded().start):
                server = stack.enter_context(launch(*arguments, **options))
            stack.callback(lambda: print(server.log()[-20_000:]))
            server.wait_until_ready()
            yield server

    return serve


@pytest.fixture(scope="session")
def worst_error():
    """The largest per-step rms log-probability error against transformers."""
    from vllm_ds4_overlay.lab.demo.oracle import Oracle

    oracle = cache(Oracle)

    def worst_error(folder, *completions):
        worst = max(max(oracle(folder).errors(completion)) for completion in completions)
        print(f"worst error {worst:.4f}")
        return worst

    return worst_error

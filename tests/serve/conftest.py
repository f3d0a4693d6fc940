from contextlib import contextmanager
from functools import cache

import pytest

from vllm_ds4_overlay.demo.server import launch


@pytest.fixture(scope="session")
def serve():
    @contextmanager
    def serve(*arguments, **options):
        with launch(*arguments, **options) as server:
            try:
                server.wait_until_ready()
                yield server
            finally:
                print(server.log()[-20_000:])

    return serve


@pytest.fixture(scope="session")
def worst_error():
    """The largest per-step rms log-probability error against transformers."""
    from vllm_ds4_overlay.demo.oracle import Oracle

    oracle = cache(Oracle)
    return lambda folder, *completions: max(max(oracle(folder).errors(c)) for c in completions)

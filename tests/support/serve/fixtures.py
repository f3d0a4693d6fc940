from contextlib import contextmanager
from functools import cache

import pytest

from vllm_ds4_overlay.lab.demo.server import launch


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
    from vllm_ds4_overlay.lab.demo.oracle import Oracle

    oracle = cache(Oracle)

    def worst_error(folder, *completions):
        worst = max(max(oracle(folder).errors(completion)) for completion in completions)
        print(f"worst error {worst:.4f}")
        return worst

    return worst_error

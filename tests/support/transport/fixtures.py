import os

import pytest

from vllm_ds4_overlay.transport import AllReduceSettings

# Read on import, before the suite clears them: GeForce owners opt in to P2P this way.
OWNERS_ENV = dict(os.environ)


@pytest.fixture
def owners_settings():
    return AllReduceSettings.from_env(OWNERS_ENV)


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def private_cache(shared_cache, monkeypatch):
    """Kernels are compiled once for these tests, and the user's own timings stay untouched."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(shared_cache))

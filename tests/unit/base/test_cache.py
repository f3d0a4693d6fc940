import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from vllm_ds4_overlay.base.cache import built_once, cache_path


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=30)
@given(st.sampled_from(["kernel.so", "kernel.so.sha256"]), st.none() | st.binary(max_size=8))
def test_a_file_is_built_again_only_if_it_or_its_checksum_is_damaged(name, damage):
    builds = []

    def fetch():
        with built_once("kernel.so", lambda: builds.append(1) or b"the kernel") as path:
            return path.read_bytes()

    fetch()
    builds.clear()
    assert (fetch(), builds) == (b"the kernel", [])
    cache_path(name).unlink() if damage is None else cache_path(name).write_bytes(damage)
    assert (fetch(), fetch(), builds) == (b"the kernel", b"the kernel", [1])

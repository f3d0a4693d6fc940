import os

import pytest
from hypothesis import settings

from tests.support.zygote import Zygote
from vllm_ds4_overlay.base.drafts import Draft

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


def pytest_configure():
    for name in [name for name in os.environ if name.startswith("DS4_")]:
        if not name.startswith("DS4_NULL_GPU"):  # the suite itself may run on a null GPU
            del os.environ[name]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # every server would compile us again
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    """A file's tests share a process, and so its fixtures. Only one process starts vLLM servers."""
    serving = {item.path for item in items if item.get_closest_marker("serve")}
    for item in items:
        file = item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group("servers" if item.path in serving else file))
        is_slow = item.path in serving or {"zygote", "serve", "service"} & set(item.fixturenames)
        if is_slow and file.startswith("tests/unit/"):
            raise pytest.UsageError(f"{item.nodeid} starts a server or a rank; move it")
    items.sort(key=lambda item: item.path not in serving)  # the longest group starts first


@pytest.fixture(scope="session")
def zygote():
    with Zygote() as zygote:
        yield zygote


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint(draft, **config) is the folder of a tiny checkpoint. Do not change its files."""
    from vllm_ds4_overlay.checkpoint.tiny import write_checkpoint
    from vllm_ds4_overlay.models.deepseek_v4.tiny import tiny_config

    written = {}

    def checkpoint(draft=Draft.MTP, **overrides):
        config = tiny_config(Draft(draft), **overrides)
        if (key := repr(config)) not in written:
            written[key] = tmp_path_factory.mktemp("checkpoint")
            write_checkpoint(written[key], config)
        return written[key]

    return checkpoint

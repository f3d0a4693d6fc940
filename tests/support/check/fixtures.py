import contextlib

import pytest

from tests.bench.conftest import _scratch_folder, serve  # noqa: F401


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:
        yield stack.enter_context

import contextlib

import pytest


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:
        yield stack.enter_context

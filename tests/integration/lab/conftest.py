import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def scratch():
    """A TMPDIR that is short enough for vLLM's socket paths."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)

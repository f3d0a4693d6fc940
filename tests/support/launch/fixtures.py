import pytest

from tests.support.launch.commands import launch


@pytest.fixture
def written(tmp_path):
    """written(text, *overrides) is the launch of a profile that holds this text."""

    def written(text, *overrides, flags=()):
        path = tmp_path / "mine.env"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        path.chmod(0o600)
        return launch(path, *overrides, flags=flags)

    return written

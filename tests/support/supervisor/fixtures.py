import pytest

from tests.support.supervisor.harness import Supervised
from tests.support.supervisor.sshd import SSHD, Sshd


@pytest.fixture
def service(tmp_path_factory):
    """Its folder's name is short, since vLLM makes sockets in it."""
    with Supervised(tmp_path_factory.mktemp("service")) as service:
        yield service


@pytest.fixture
def sshd(tmp_path_factory):
    if SSHD is None:
        pytest.skip("needs sshd (Debian: openssh-server)")
    with Sshd(tmp_path_factory.mktemp("sshd")) as sshd:
        yield sshd

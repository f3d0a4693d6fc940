from tests.support.supervisor.fixtures import service, sshd  # noqa: F401

from tests.support.launch.commands import plain_environment  # noqa: F401

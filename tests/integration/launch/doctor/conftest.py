from tests.launch.support import plain_environment  # noqa: F401

from tests.support.launch.commands import plain_environment  # noqa: F401
from tests.support.launch.fixtures import written  # noqa: F401

from tests.support.bench.fixtures import _scratch_folder, serve  # noqa: F401
from tests.support.check.fixtures import _whatever_the_load, start  # noqa: F401

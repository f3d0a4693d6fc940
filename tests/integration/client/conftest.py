from tests.support.bench.fixtures import _scratch_folder, serve  # noqa: F401

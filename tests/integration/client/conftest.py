from tests.bench.conftest import _scratch_folder, serve  # noqa: F401

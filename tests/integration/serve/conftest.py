from tests.support.serve.fixtures import serve, worst_error  # noqa: F401

from tests.support.transport.fixtures import owners_settings, private_cache, shared_cache  # noqa: F401

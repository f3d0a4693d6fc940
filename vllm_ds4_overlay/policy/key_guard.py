"""The middleware that asks for the API key on every route, and the servers that cannot take it."""

from typing import NoReturn

from vllm_ds4_overlay.base.errors import BadInputError

KEY_GUARD = "vllm_ds4_overlay.plugin.api_key.RequireKey"  # as --middleware names it


def refuse_key_with(frontend: str) -> NoReturn:
    """Refuses an API key beside `frontend`, an option that starts another server than Python's."""
    raise BadInputError(
        f"with {frontend}, vLLM would answer some requests without the API key. "
        "Drop that option; or drop the key, and check it in a proxy."
    )

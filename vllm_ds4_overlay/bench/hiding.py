"""Keeps secrets out of what a result records, since people publish results and reports."""

from collections.abc import Mapping, Sequence
from typing import Any

from vllm_ds4_overlay.launch.secrets import HIDDEN, is_secret, redact


def hidden(tree: Mapping[str, Any], secrets: Sequence[str] = ()) -> dict[str, Any]:
    """A copy of a JSON object, without these secrets or anything that is named like one."""

    def hide(name: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: hide(key, item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [hide(name, item) for item in value]
        if value and not isinstance(value, bool) and is_secret(name):
            return HIDDEN
        return redact(value, secrets) if isinstance(value, str) else value

    return hide("", tree)

"""Command-line text that `bench`, `check` and `client` share. Light enough for `--help`."""

import contextlib
import json
import re
from collections.abc import Sequence
from typing import Any

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.values import LONGEST, read_count

_FIXED_FIELDS = ("model", "messages", "stream", "stream_options", "n")


def require_storable(value: Any, source: str) -> None:
    """Refuses a value that JSON cannot hold, which would otherwise fail after hours of work."""
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False, default=str).encode()
    except ValueError as error:
        raise BadInputError(f"{source} must hold finite numbers and UTF-8 text only") from error


def count(text: str, option: str, least: int = 0, most: int = LONGEST) -> int:
    """Reads a count as a profile does: 8k is 8,192, 1m is 1,048,576, and 100,000 is itself."""
    with contextlib.suppress(ValueError):
        if least <= (value := read_count(text.strip())) <= most:
            return value
    raise BadInputError(f"{option} takes {least} to {most:,}, like 64 or 1k, not {text!r}")


def counts(text: str, option: str, least: int = 0, most: int = LONGEST) -> list[int]:
    """Reads a list. A comma and a space always separate values; a bare comma may group digits."""
    parts = []
    for item in re.split(r",\s+", text.strip()):
        if _is_one_count(item, most):
            parts.append(item)
        elif re.search(r",0[0-9]", item):
            raise BadInputError(
                f"commas separate the values of {option}: write 8k,100000 or '8k, 100,000'"
            )
        else:
            parts += item.split(",")
    return sorted({count(part, option, least, most) for part in parts})


def _is_one_count(text: str, most: int) -> bool:
    """Whether commas group digits: they do in 100,000 and 32,768, but not in 128,512 or 64,512."""
    try:
        value = read_count(text)
    except ValueError:
        return False
    if "," not in text or value > most:
        return "," not in text
    groups = re.split(r"\D", text)
    all_powers_of_two = all(int(group).bit_count() == 1 for group in groups)
    return any(group[0] == "0" for group in groups) or not (value % 1024 or all_powers_of_two)


def names(texts: Sequence[str] | None) -> list[str]:
    return [name.strip() for text in texts or () for name in text.split(",")]


def labels(texts: Sequence[str] | None) -> dict[str, str]:
    if bad := [text for text in texts or () if "=" not in text]:
        raise BadInputError(f"write --label as NAME=VALUE, not {bad[0]!r}")
    return dict(text.split("=", 1) for text in texts or ())


def extra_body(text: str | None) -> dict[str, Any]:
    try:
        fields = json.loads(text or "{}")
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise BadInputError("""--extra-body takes a JSON object, like '{"top_k": 20}'""")
    require_storable(fields, "--extra-body")
    if fixed := [name for name in _FIXED_FIELDS if name in fields]:
        raise BadInputError(f"--extra-body may not set {fixed[0]!r}, which the protocol fixes")
    return fields

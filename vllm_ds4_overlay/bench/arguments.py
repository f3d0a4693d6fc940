"""Command-line text that `bench`, `check` and `client` share. Light enough for `--help`."""

import json
import re
from collections.abc import Sequence
from typing import Any

from vllm_ds4_overlay.errors import BadInputError

MOST_TOKENS = 16 << 20
_COUNT = re.compile(r"([0-9]{1,9})\s*([KM]?)")
_FIXED_FIELDS = ("model", "messages", "stream", "stream_options", "n")


def require_storable(value: Any, source: str) -> None:
    """Whatever is given may end in a JSON file, and must not fail there after hours of work."""
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False, default=str).encode()
    except ValueError as error:
        raise BadInputError(f"{source} must hold finite numbers and UTF-8 text only") from error


def count(text: str, option: str, least: int = 0, most: int = MOST_TOKENS) -> int:
    """As context lengths are named: 8k is 8,192, and 1m is 1,048,576."""
    match = _COUNT.fullmatch(text.strip().upper())
    value = int(match[1]) << {"": 0, "K": 10, "M": 20}[match[2]] if match else -1
    if not least <= value <= most:
        raise BadInputError(f"{option} takes {least} to {most:,}, like 64 or 1k, not {text!r}")
    return value


def counts(text: str, option: str, least: int = 0, most: int = MOST_TOKENS) -> list[int]:
    if re.search(r",\s*0[0-9]", text):
        raise BadInputError(f"commas separate the values of {option}: write 100000, not 100,000")
    return sorted({count(part, option, least, most) for part in text.split(",")})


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

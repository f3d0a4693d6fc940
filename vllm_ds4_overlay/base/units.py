"""Rounding, and sizes in bytes. Sizes are binary: 64KB is 65,536."""

import re
from fractions import Fraction

from vllm_ds4_overlay.base.errors import BadInputError

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40
_PREFIXES = {"T": TIB, "G": GIB, "M": MIB, "K": KIB}
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)\s*(?:([KMGT])I?)?B?")


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def parse_bytes(text: str) -> int:
    match = _SIZE.fullmatch(text.strip().upper())
    if match is None:
        raise BadInputError(f"{text!r} is not a size: write it like 65536, 64KB or 1.5GiB")
    return int(Fraction(match[1]) * _PREFIXES.get(match[2], 1))


def format_bytes(num_bytes: int) -> str:
    for prefix, size in _PREFIXES.items():
        if num_bytes >= size:
            return f"{round(num_bytes / size, 2):g} {prefix}iB"
    return f"{num_bytes} B"

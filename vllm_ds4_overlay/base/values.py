"""Reads the values of profiles, options and variables, in the forms that people write them.

A reader raises ValueError with what to write instead.
"""

import difflib
import ipaddress
import os
import re
from collections.abc import Callable, Iterable
from enum import StrEnum
from urllib.parse import SplitResult, urlsplit

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.units import MIB, parse_bytes

SWITCHES = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}
CURLY_QUOTES = tuple("\u201c\u201d\u201e\u2018\u2019\u201a\xab\xbb")
LONGEST = 1 << 24  # tokens
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:[,_ ]\d{3})+")
_HOST_NAME = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)
_GPU = re.compile(r"\d{1,3}|(?:GPU|MIG)-[\w/-]+", re.ASCII)


def option[T](name: str, text: str | None, read: Callable[[str], T]) -> T | None:
    """Reads an option's text with one of these readers. A bad value is a `BadInputError`."""
    if text is None:
        return None
    try:
        return read(text.strip())
    except ValueError as error:
        raise BadInputError(f"{name} cannot be {text[:60]!r}: {error}") from None


def guess(word: str, known: Iterable[str], likeness: float = 0.66) -> str:
    return next(iter(difflib.get_close_matches(word[:100], list(known), 1, likeness)), "")


def did_you_mean(word: str | None) -> str:
    return f" (did you mean {word}?)" if word else ""


def read_count(text: str) -> int:
    digits = re.sub(r"\D", "", text) if _GROUPED.fullmatch(text) else text
    if not re.fullmatch(r"[0-9]{1,12}\s*[KM]?", digits.upper()):
        raise ValueError("write a whole number, such as 3, 8192 or 512K")
    return parse_bytes(digits)


def read_length(text: str) -> int:
    if not 1 <= (tokens := read_count(text)) <= LONGEST:
        raise ValueError(f"write 1 to {LONGEST} tokens")
    return tokens


def read_size(text: str) -> int:
    try:
        return parse_bytes(text)
    except ValueError:
        raise ValueError("write a size, such as 65536, 64KB or 10GiB") from None


def read_memory(text: str) -> int:
    if (size := read_size(text)) < MIB:
        raise ValueError("write a size with its unit, such as 10GiB or 95.5GiB")
    return size


def read_sizes(text: str) -> tuple[int, ...]:
    """Reads a list of sizes. Commas or spaces part them, and a space may come before a unit."""
    return tuple(map(read_memory, _items(re.sub(r"(?<=\d)\s+(?=[A-Za-z])", "", text))))


def is_on_for_vllm(text: str) -> bool:
    """vLLM reads most of its switches as `bool(int(text))`."""
    return bool(re.fullmatch(r"\s*0*[1-9]\d*\s*", text))


def read_chip(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"(\d{1,2})[.,](\d)", text)):
        raise ValueError("write a compute capability, such as 8.6 or 12.0")
    return int(found[1]), int(found[2])


def read_counts(text: str) -> tuple[int, ...]:
    return tuple(map(read_count, _items(text)))


def read_fraction(text: str) -> float:
    try:
        value = round(float(text[:-1]) / 100 if text.endswith("%") else float(text), 6)
    except ValueError:
        value = 0
    if not 0 < value <= 1:
        raise ValueError("write a fraction above 0 and at most 1, such as 0.94")
    return value


def read_switch(text: str) -> bool | None:
    if text.lower() not in (*SWITCHES, "auto"):
        raise ValueError("write 1, 0 or auto")
    return SWITCHES.get(text.lower())


def one_of[Choice: StrEnum](kind: type[Choice]) -> Callable[[str], Choice]:
    def read(text: str) -> Choice:
        if text.lower() not in list(kind):
            raise ValueError(f"use one of {', '.join(kind)}")
        return kind(text.lower())

    return read


def read_word(text: str) -> str:
    if text.startswith("-"):
        raise ValueError("it must not start with -, or it would be read as a flag")
    return text


def read_names(text: str) -> tuple[str, ...]:
    return tuple(map(read_word, _items(text)))


def read_api_key(text: str) -> str:
    if not (text.isascii() and text.isprintable()):
        raise ValueError("clients can send only ASCII in a header; retype it")
    return text


def or_auto[T](read: Callable[[str], T]) -> Callable[[str], T | None]:
    return lambda text: None if text.lower() in ("auto", "-1") else read(text)


def read_model_name(text: str) -> str:
    is_page = re.match(r"(?i)https?://|[\w.-]+\.(co|com|cn)/[^/]+/.", text)
    if is_page and not os.path.exists(text):  # noqa: PTH110  Path's raises on a long name
        raise ValueError("write a folder, or the hub id alone, as in deepseek-ai/DeepSeek-V4-Flash")
    return home_expanded(read_word(text))


def home_expanded(text: str) -> str:
    return os.path.expanduser(text) if text.startswith("~/") else text  # noqa: PTH111  keeps it as written


def read_address(text: str) -> str:
    try:
        address = str(ipaddress.ip_address(text.strip("[]").partition("%")[0]))
    except ValueError:
        address = text if _HOST_NAME.fullmatch(text) else ""
    if not address or "%" in text:
        raise ValueError("write an IP address or a host name, with no scheme, zone or port")
    return address


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def split_url(text: str) -> SplitResult:
    """Reads an HTTP server's URL, whose scheme may be left out."""
    url = urlsplit(text if "://" in text else f"http://{text}")
    if url.scheme not in ("http", "https") or not (url.hostname or "").encode("idna"):
        raise ValueError("write it like http://127.0.0.1:8000")
    if url.port == 0:  # asking for it raises on any other bad port
        raise ValueError("write a port from 1 to 65535")
    return url


def format_url(scheme: str, host: str, port: int) -> str:
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def read_ssh(text: str) -> str:
    if not re.fullmatch(r"\w[\w.@:/\[\]-]*", text, re.ASCII):
        raise ValueError("write host, user@host or ssh://user@host:port")
    return text


def read_gpus(text: str) -> tuple[str, ...]:
    gpus = _items(text)
    if not all(_GPU.fullmatch(gpu) for gpu in gpus):
        raise ValueError("list GPU numbers or UUIDs, such as 0,1,2")
    gpus = [str(int(gpu)) if gpu.isdigit() else gpu for gpu in gpus]
    if len(set(gpus)) < len(gpus):
        raise ValueError("list each GPU once")
    return tuple(gpus)


def _items(text: str) -> list[str]:
    return re.findall(r"[^\s,]+", text) or [""]

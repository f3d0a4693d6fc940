"""The kinds of value that a profile holds, each read in the forms that people write it."""

import ipaddress
import re
import shlex
from collections.abc import Callable
from pathlib import PosixPath
from typing import Annotated, Any

from pydantic import BeforeValidator

from vllm_ds4_overlay.units import parse_bytes

SWITCHES = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}
_GROUPED = re.compile(r"\d{1,3}(?:[,_ ]\d{3})+")
_HOST_NAME = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)
_GPU = re.compile(r"\d{1,3}|(?:GPU|MIG)-[\w/-]+", re.ASCII)


def _count(text: str) -> int:
    digits = re.sub(r"\D", "", text) if _GROUPED.fullmatch(text) else text
    if not re.fullmatch(r"\d{1,12}\s*[KM]?", digits.upper()):
        raise ValueError("write a whole number, such as 3, 8192 or 512K")
    return parse_bytes(digits)


def _size(text: str) -> int:
    try:
        return parse_bytes(text)
    except ValueError:
        raise ValueError("write a size, such as 65536, 64KB or 10GiB") from None


def _fraction(text: str) -> float:
    try:
        value = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        value = 0
    if not 0 < value <= 1:
        raise ValueError("write a fraction above 0 and at most 1, such as 0.94")
    return round(value, 6)


def _switch(text: str) -> bool | None:
    if text.lower() not in (*SWITCHES, "auto"):
        raise ValueError("write 1, 0 or auto")
    return SWITCHES.get(text.lower())


def _word(text: str) -> str:
    if text.startswith("-"):
        raise ValueError("it must not start with -, or it would be read as a flag")
    return text


def _model(text: str) -> str:
    return str(PosixPath(text).expanduser()) if text.startswith("~/") else _word(text)


def _address(text: str) -> str:
    try:
        return str(ipaddress.ip_address(text.strip("[]")))
    except ValueError:
        if _HOST_NAME.fullmatch(text):
            return text
        raise ValueError("write an IP address or a host name, with no scheme or port") from None


def _ssh(text: str) -> str:
    if not re.fullmatch(r"\w[\w.@:/%\[\]-]*", text, re.ASCII):
        raise ValueError("write host, user@host or ssh://user@host:port")
    return text


def _items(text: str) -> list[str]:
    return re.findall(r"[^\s,]+", text)


def _gpus(text: str) -> list[str]:
    gpus = _items(text)
    if not gpus or not all(_GPU.fullmatch(gpu) for gpu in gpus):
        raise ValueError("list GPU numbers or UUIDs, such as 0,1,2")
    gpus = [str(int(gpu)) if gpu.isdigit() else gpu for gpu in gpus]
    if len(set(gpus)) < len(gpus):
        raise ValueError("list each GPU once")
    return gpus


def _list_of(read: Callable[[str], Any]) -> BeforeValidator:
    return BeforeValidator(lambda text: [read(item.strip()) for item in text.split(",")])


Count = Annotated[int, BeforeValidator(_count)]
Size = Annotated[int, BeforeValidator(_size)]
Fraction = Annotated[float, BeforeValidator(_fraction)]
Switch = Annotated[bool | None, BeforeValidator(_switch)]
Word = Annotated[str, BeforeValidator(_word)]
Model = Annotated[str, BeforeValidator(_model)]
Address = Annotated[str, BeforeValidator(_address)]
Ssh = Annotated[str, BeforeValidator(_ssh)]
Gpus = Annotated[tuple[str, ...], BeforeValidator(_gpus)]
Counts = Annotated[tuple[int, ...], _list_of(_count)]
Sizes = Annotated[tuple[int, ...], _list_of(_size)]
Flags = Annotated[tuple[str, ...], BeforeValidator(shlex.split)]

DASHED = BeforeValidator(lambda text: text.lower().replace("_", "-"))
LOWER = BeforeValidator(lambda text: text.lower().replace("-", "_"))
UPPER = BeforeValidator(lambda text: text.upper().replace("-", "_"))

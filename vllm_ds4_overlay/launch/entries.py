"""`KEY=VALUE` text, read and never executed. Messages never quote a line: it may hold a secret."""

import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path

from dotenv.parser import Binding, parse_stream

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.files import read_small
from vllm_ds4_overlay.base.secrets import is_secret
from vllm_ds4_overlay.base.units import KIB, format_bytes
from vllm_ds4_overlay.base.values import CURLY_QUOTES

MAX_BYTES = 64 * KIB
_KEY = re.compile(r"[A-Za-z_][\w-]{0,99}", re.ASCII)
_REFERENCE = re.compile(
    r"\\\$|\$\{(\w+)(?::?[-=]((?:[^${}]|\$\w|\$\{\w+\})*))?\}|\$([A-Za-z_]\w*)|\$\{", re.ASCII
)
_QUOTED = re.compile(r"""(["'])(.*)\1""")
# A quoted list of flags may go on over several lines. Any other line break is a missing quote.
_CONTINUATION = re.compile(r"\\\n|\n(?=[ \t\n]*(?:-|\Z))")
_COMMENT = re.compile(r"""('[^']*'|"(?:\\.|[^"\\])*"|\\.)|(?<!\S)#.*""")
_INVISIBLE = re.compile(r"[\u200b-\u200f\u2060\ufeff]")
_SUBSTITUTION = re.compile(r"\$\(|`")
_OPERATOR = re.compile(r"[;&|<>]")
_SECOND_KEY = re.compile(r"\s[A-Z_][A-Z0-9_]*=")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\ud800-\udfff]")


class Layer(IntEnum):
    """A higher layer overrides a lower one; within one layer, values must agree."""

    INHERITED = 0  # a variable that the server would read by itself
    FILE = 1
    FILE_FLAGS = 2  # in that source's EXTRA_ARGS
    ENVIRONMENT = 3
    ENVIRONMENT_FLAGS = 4
    ARGUMENTS = 5
    ARGUMENT_FLAGS = 6
    FLAGS = 7


@dataclass(frozen=True)
class Entry:
    key: str  # as the user spelt it
    value: str = field(repr=False)
    place: str
    layer: Layer
    referenced: frozenset[str] = frozenset()  # variables of the environment that gave its value

    def __post_init__(self) -> None:
        if _CONTROL.search(self.value):
            raise self.error("holds a line break or a control character; check its quotes")
        if self.value.strip().startswith(CURLY_QUOTES) or _INVISIBLE.search(self.value):
            raise self.error("has a typographic quote or an invisible character; retype it")
        if len(self.value) > MAX_BYTES:
            raise self.error(f"is longer than {format_bytes(MAX_BYTES)}")

    def __str__(self) -> str:
        return f"{self.key} ({self.place})"

    def error(self, fault: str) -> BadInputError:
        return BadInputError(f"{self.place}: {self.key} {fault}")


def read_file(path: Path) -> list[Entry]:
    data = read_small(path, MAX_BYTES)
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInputError(f"{path}, line {line}: this is not UTF-8; save it as UTF-8") from None
    return list(read_text(text, str(path)))


def read_arguments(arguments: Sequence[str]) -> list[Entry]:
    """Reads KEY=VALUE arguments, which the user's shell has already unquoted and expanded."""
    entries = []
    for number, argument in enumerate(arguments, 1):
        key, equals, value = argument.partition("=")
        if not equals or not _KEY.fullmatch(key):
            raise BadInputError(
                f"argument {number} after the profile is not KEY=VALUE; put vLLM's flags after --"
            )
        entries.append(Entry(key, value, "command line", Layer.ARGUMENTS))
    return entries


def without_comments(flags: str) -> str:
    """Removes comments. As in a shell, # starts one only at a word's start and outside quotes."""
    return _COMMENT.sub(lambda found: found[1] or "", flags)


def read_text(text: str, source: str) -> Iterator[Entry]:
    earlier: dict[str, str] = {}
    total = 0
    for binding in parse_stream(io.StringIO(text, newline=None)):
        if binding.key is None and not binding.error:
            continue
        written = binding.original.string
        blank = written[: len(written) - len(written.lstrip())]
        place = f"{source}, line {binding.original.line + blank.count(chr(10))}"
        entry = _entry(binding, place, earlier)
        earlier[entry.key] = entry.value
        if (total := total + len(entry.value)) > 2 * MAX_BYTES:
            raise entry.error(f"expands the profile to over {format_bytes(2 * MAX_BYTES)}")
        yield entry


def _entry(binding: Binding, place: str, earlier: Mapping[str, str]) -> Entry:
    name, equals, written = binding.original.string.partition("=")
    name = name.strip().removeprefix("export").strip() if binding.key is None else binding.key
    if not equals or not _KEY.fullmatch(name):
        raise BadInputError(
            f"{place} is not KEY=VALUE. A profile is never executed: remove shell commands, "
            "and start a comment with #"
        )
    text = binding.value or ""
    if re.search("EXTRA_(VLLM_)?ARGS$", name.upper()):
        text = without_comments(text)
        text = _CONTINUATION.sub(lambda found: " " * (found[0] == "\n"), text)
    entry = Entry(name, text, place, Layer.FILE)
    if binding.error:
        raise entry.error("has an unclosed quote, or text after its closing quote")
    quote = written.lstrip()[:1]
    if quote == "'":
        return entry
    if _SUBSTITUTION.search(entry.value) or (quote != '"' and _OPERATOR.search(entry.value)):
        raise entry.error(
            "holds a shell command, and a profile is never executed. Write the value itself, "
            "or put it in single quotes if it is plain text"
        )
    if quote != '"' and _SECOND_KEY.search(entry.value):
        raise entry.error("is followed by another key; put each KEY=VALUE on its own line")
    return _expanded(entry, earlier)


def _expanded(entry: Entry, earlier: Mapping[str, str]) -> Entry:
    variables, referenced = {**os.environ, **earlier}, set()

    def value_of(reference: re.Match[str]) -> str:
        if reference[0] == r"\$":
            return "$"
        name, default = reference[1] or reference[3], reference[2]
        if name is None:
            raise entry.error("may use only ${NAME} and ${NAME:-default}")
        if name not in variables and default is None:
            raise entry.error(
                f"uses {'a variable' if is_secret(entry.key) else '$' + name}, which is not set. "
                "Set it, or put the value in single quotes if it is plain text"
            )
        if name not in earlier and (variables.get(name) or default is None):
            referenced.add(name)
        if quoted := _QUOTED.fullmatch(default or ""):
            default = quoted[2]
        value = variables.get(name) or _REFERENCE.sub(value_of, default or "")
        if len(value) * entry.value.count("$") > 4 * MAX_BYTES:
            raise entry.error(f"expands to more than {format_bytes(MAX_BYTES)}")
        return value

    value = _REFERENCE.sub(value_of, entry.value)
    return replace(entry, value=value, referenced=frozenset(referenced))

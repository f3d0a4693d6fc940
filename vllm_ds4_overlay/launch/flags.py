"""vLLM's flags, read as its own parser reads them, merged, and written as one command."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.files import read_small
from vllm_ds4_overlay.base.secrets import redact
from vllm_ds4_overlay.base.units import MIB
from vllm_ds4_overlay.base.values import CURLY_QUOTES, did_you_mean, guess, home_expanded
from vllm_ds4_overlay.launch.vllm_options import Option, find_option, is_current, table

Options = Mapping[str, Any]
"""By a flag's full name: a bool for a switch, a dict for JSON, a tuple for several values."""

CONFIG, SPECULATIVE, COMPILATION = "--config", "--speculative-config", "--compilation-config"
# Two spellings of one setting, of which vLLM takes one in silence or refuses the pair.
_FLAG_OF_FIELD = {
    ("--kernel-config", "moe_backend"): "--moe-backend",
    ("--kernel-config", "linear_backend"): "--linear-backend",
    ("--kernel-config", "enable_flashinfer_autotune"): "--enable-flashinfer-autotune",
    ("--attention-config", "backend"): "--attention-backend",
    (COMPILATION, "max_cudagraph_capture_size"): "--max-cudagraph-capture-size",
    (COMPILATION, "cudagraph_capture_sizes"): "--cudagraph-capture-sizes",
}
_FIELD_OF_FLAG = {
    "--spec-method": "method",
    "--spec-model": "model",
    "--spec-tokens": "num_speculative_tokens",
}
_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,15})?)([kmgt])|(\d{1,15})([KMGT]?)", re.ASCII)
_KEY_FLAG = r"--api[-_]k(ey?)?"
_FORMS = {"count": "a whole number", "number": "a number", "size": "a number, such as 8192 or 8K"}


@dataclass(frozen=True)
class Flag:
    option: Option
    on: bool = True  # False for --no-... and its like
    path: str = ""  # what follows the dot in --compilation-config.cudagraph_mode
    values: tuple[str, ...] = field(default=(), repr=False)

    @property
    def name(self) -> str:
        return self.option.name


def read_flags(words: Sequence[str]) -> list[Flag]:
    groups: list[list[str]] = []
    for word in words:
        if word.startswith(("\N{EN DASH}", "\N{EM DASH}", *CURLY_QUOTES)):
            raise BadInputError(
                "a vLLM flag has a typographic dash or quote; retype it as a plain -- or '"
            )
        # A generated key may start with a dash.
        awaits_secret = groups and len(groups[-1]) == 1 and re.fullmatch(_KEY_FLAG, groups[-1][0])
        if re.match("--" if awaits_secret else r"-(?![\d.]|$)", word):
            groups.append([word])
        elif groups:
            groups[-1].append(word)
        else:
            raise BadInputError("vLLM's flags must start with a flag; KEY=VALUE goes before --")
    return [_flag(*group) for group in groups]


def _flag(first: str, *values: str) -> Flag:
    if attached := re.fullmatch(r"(-O)=?(.*)|(-[nr])(\d+)", first):
        first = attached[3] or "--optimization-level"
        values = (*filter(None, [attached[2] or attached[4]]), *values)
    spelt, equals, value = first.partition("=")
    name, _, path = spelt.partition(".")
    if re.search(r"\s", name):  # what follows the space may be a secret
        raise BadInputError(f"{name.split()[0]} is quoted together with its value; part them")
    return Flag(*find_option(name.replace("_", "-")), path, (value, *values) if equals else values)


def read_options(words: Sequence[str]) -> dict[str, Any]:
    """What these words tell vLLM. A later flag wins, and any flag over a `--config` file."""
    flags = read_flags(words)
    files = [str(_value(flag)) for flag in flags if flag.name == CONFIG]
    filed = [flag for file in files for flag in read_flags(list(_config_words(file)))]
    options: dict[str, Any] = {}
    for flag in (*filed, *flags):
        if flag.name != CONFIG:
            options = merged(options, _options_of(flag))
    return options


def repeated(words: Sequence[str]) -> list[str]:
    """The flags that are given twice, and whose first value the second replaces."""
    earlier: dict[str, Any] = {}
    lost = []
    for flag in read_flags(words):
        if flag.option.takes != "repeated" and not flag.path.endswith("+"):
            both = merged(earlier, given := _options_of(flag))
            lost += [name for name, value in merged(given, earlier).items() if value != both[name]]
            earlier = both
    return list(dict.fromkeys(lost))


def merged(first: Options, second: Options) -> dict[str, Any]:
    """Merges options. The second wins, but JSON is merged field by field, so none is lost."""
    both = dict(first)
    for name, value in second.items():
        earlier = both.get(name)
        if isinstance(value, dict) and isinstance(earlier, dict):
            value = merged(earlier, value)
        elif isinstance(value, _Appended) and isinstance(earlier, list):
            value = _Appended([*earlier, *value])
        both[name] = value
    return both


class _Appended(list[str]):
    """Values that add to earlier ones: of a repeated flag, or of `--flag.field+`."""


def command_line(options: Options) -> list[str]:
    """Writes options as words, and leaves out any that is None."""
    words: list[str] = []
    for name, value in options.items():
        if isinstance(value, bool):
            words.append(name if value else f"--no-{name[2:]}")
        elif isinstance(value, _Appended):
            words += [f"{name}={item}" for item in value]
        elif isinstance(value, str) and re.match(r"-\D", value):
            words.append(f"{name}={value}")
        elif value is not None:
            words += [name, *value_words(value)]
    return words


def value_words(value: object) -> list[str]:
    if isinstance(value, dict):
        return [json.dumps(value, separators=(",", ":"), ensure_ascii=False)]
    return list(map(str, value)) if isinstance(value, tuple | list) else [str(value)]


def _options_of(flag: Flag) -> Options:
    value = _value(flag)
    if flag.name in _FIELD_OF_FLAG:
        return {SPECULATIVE: {_FIELD_OF_FLAG[flag.name]: value}}
    if not isinstance(value, dict):
        return {flag.name: value}
    if form := _FORMS.get(flag.option.kind):
        raise BadInputError(f"{flag.name} cannot be JSON: write {form}")
    for name in value:
        if flag.option.fields and name not in flag.option.fields and is_current():
            meant = did_you_mean(guess(name, flag.option.fields, 0.8))
            raise BadInputError(f"{flag.name} has no field {name[:60]!r}{meant}; correct it")
    options: dict[str, Any] = {}
    for (name, json_field), own_flag in _FLAG_OF_FIELD.items():
        if name == flag.name and value.get(json_field) is not None:
            options |= read_options(list(_words(own_flag, value.pop(json_field))))
    return options | ({flag.name: value} if value else {})


def _value(flag: Flag) -> Any:
    takes, count = "one" if flag.path else flag.option.takes, len(flag.values)
    allowed = {"none": count == 0, "optional": count <= 1, "several": count > 0, "unknown": True}
    if not allowed.get(takes, count == 1):
        wanted = {"none": "no value", "several": "at least one value"}.get(takes, "one value")
        raise BadInputError(
            f"{flag.name} takes {wanted}, and has {count}. Quote a value that holds spaces; "
            "KEY=VALUE goes before --"
        )
    if flag.path:
        return _dotted(flag.path, flag.values[0])
    values = [_typed(flag.option, text) for text in flag.values]
    if takes == "repeated":
        return _Appended(values)
    if takes == "several" or count > 1:
        return tuple(values)
    return values[0] if values else flag.on


def _typed(option: Option, text: str) -> Any:
    with suppress(ValueError, RecursionError):
        if text.lstrip().startswith("{"):
            return json.loads(text)
    if option.kind == "json" and text not in ("", "None"):
        raise BadInputError(f"{option.name} must be a JSON object; put single quotes around it")
    if option.name == "--max-model-len" and text.lower() in ("auto", "-1"):
        return "auto"
    if option.name.endswith(("moe-backend", "linear-backend", "topk-backend")):
        text = text.lower().replace("-", "_")
    wanted = _FORMS.get(option.kind)
    if option.choices and not set(text.split(",")) <= set(option.choices) and is_current():
        wanted = f"one of {', '.join(option.choices)}"
    else:
        with suppress(ValueError):
            return {"count": int, "number": float, "size": _size}.get(option.kind, str)(text)  # type: ignore[operator]
    raise BadInputError(f"{option.name} cannot be {redact(text)[:60]!r}: write {wanted}")


def _size(text: str) -> int:
    """Reads a size as vLLM's flags do: 1k is 1,000, and 1K is 1,024."""
    if not (size := _SIZE.fullmatch(text.strip())):
        raise ValueError(text)
    if size[2]:
        return int(float(size[1]) * 1000 ** ("kmgt".index(size[2]) + 1))
    return int(size[3]) << 10 * ("KMGT".index(size[4]) + 1 if size[4] else 0)


def _dotted(path: str, text: str) -> dict[str, Any]:
    value: Any = text
    if path.endswith("+"):
        value = _Appended(text.split(","))
    else:
        for read in (_size, json.loads):
            with suppress(ValueError, RecursionError):
                value = read(text)
    for name in reversed(path.removesuffix("+").split(".")):
        value = {name: value}
    return value


def _config_words(file: str) -> Iterator[str]:
    """Expands a --config file. In vLLM our flags would outrank it, and workers may lack it."""
    import yaml  # type: ignore[import-untyped]

    try:
        config = yaml.safe_load(read_small(Path(home_expanded(file)), MIB))
    except (yaml.YAMLError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise BadInputError(f"--config {file} must be YAML, with one `flag: value` on a line")
    for name, value in config.items():
        yield from _words(f"--{name}".replace("_", "-"), value)


def _words(flag: str, value: object) -> Iterator[str]:
    if isinstance(value, bool):
        negation = f"--no-{flag[2:]}"
        yield from [flag] if value else [negation] * (negation in table().by_spelling)
    elif isinstance(value, list):
        yield from [flag, *map(str, value)] if value else []
    elif value is not None:
        yield f"{flag}={json.dumps(value, default=str) if isinstance(value, dict) else value}"


def is_vllm_serve(argv: Sequence[str]) -> bool:
    return [Path(word).name for word in argv[:2]] == ["vllm", "serve"]


def options_in(argv: Sequence[str]) -> dict[str, Any]:
    """The options in a user's own command. `--config` is one only if its file is unreadable.

    The command may run any program, or a vLLM with flags of its own, so other words are left alone.
    """
    options: dict[str, Any] = {}
    for name, place in sorted(_flags_in(argv), key=lambda flag: flag[0] != CONFIG):
        try:
            options = merged(options, read_options([argv[n] for n in place]))
        except BadInputError:
            options[name] = None  # whether the value will do is for the program to say
    return options


def without_flag(unwanted: str, argv: Sequence[str]) -> list[str]:
    """A user's own command without a flag and its values, however it is spelt."""
    places = [n for name, place in _flags_in(argv) if name == unwanted for n in place]
    return [word for n, word in enumerate(argv) if n not in places]


def _flags_in(argv: Sequence[str]) -> Iterator[tuple[str, range]]:
    starts = [n for n, word in enumerate(argv) if word.startswith("-")]
    for start, end in pairwise([*starts, len(argv)]):
        with suppress(BadInputError):
            for flag in read_flags([argv[start]]):
                # The model's name may follow a flag's last value.
                if flag.values or flag.option.takes == "none":
                    end = start + 1
                elif flag.option.takes != "several":
                    end = min(end, start + 2)
                yield flag.name, range(start, end)

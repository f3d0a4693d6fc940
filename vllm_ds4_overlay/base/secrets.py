"""What is a secret, where one stands in a command or a line of text, and how to hide it."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.variables import Variable

HIDDEN = "<secret>"
Span = tuple[int, int]

_SECRET_NAME = re.compile(
    r"(?:^|_)(?:TOKEN|(?:API|ACCESS|SECRET|PRIVATE)?KEYS?|SECRETS?|PASS(?:WORD|WD|PHRASE)|AUTH"
    r"|AUTHORIZATION|CREDENTIALS?|CONNECTION_STRING|ACCESS_KEY_ID|OTLP_\w*HEADERS|SIG(?:NATURE)?)$"
    r"|_(?:PWD|PASS)$|PASSWORD$"
)
# A tokenizer's tokens, and switches that are about secrets.
_HARMLESS_NAME = re.compile(
    r"(?:^|_)(?:(?:BOS|EOS|PAD|UNK|MASK|START|END|STOP|PER|FIRST|IMPLICIT)_TOKEN|NO_KEY"
    r"|ALLOW_CREDENTIALS)$"
)
_WORD_BREAK = re.compile(r"[-.]|(?<=[a-z])(?=[A-Z])")
# A password may hold a bare slash, so it runs to the URL's last @. A port followed by a path with
# an @ looks the same, and is hidden too.
_URL_LOGINS = (
    re.compile(r"(?<!ssh)://([^\s/\"]+)@"),
    re.compile(r"://([^\s/\":\[]*:(?:(?!://)[^\s\"])+)@"),
)
_LOGINS = (
    *_URL_LOGINS,
    # A proxy, written without a scheme. The bound keeps a long line from taking quadratic time.
    re.compile(r"(?:^|=)([\w.%+-]+:(?!//)[^\s\"]{1,2048})@[\w\[]"),
    re.compile(r"\b(?:Bearer|Authorization: *Basic)(?: |%20)+([\w.~+/=-]{4,})"),
)
# A name as JSON, Python, a shell, a URL's query or a command gives it, and the value after it.
_NAME = re.compile(r"""(["'])([\w.-]+)\1\s*:\s*|(?<![\w.-])(?:([\w.-]+)=|(--[\w.-]+)\s+(?!-))""")
_VALUE = re.compile(r"""\[?\s?"((?:[^"\\]|\\.)*)"|\[?\s?'((?:[^'\\]|\\.)*)'|([^\s&;,'"{}\[]+)""")
_PLACEHOLDER = re.compile(r"KEY=VALUE\b")  # in this package's own messages
# A short secret is hidden only as a word of its own, or `k` would garble every line. A colour
# code, a backslash escape and a percent escape end in a letter or a digit, yet part two words.
_WHOLE_WORD_BELOW = 8
_WORD_START = r"(?:(?<!\w)|(?<=[\d\[]m)|(?<=\\[nrt])|(?<=%[0-9A-Fa-f]{2}))"
_WITHHELD = Variable.FLAG_SECRET.format(r"\d+")
_STAND_IN = re.compile(rf"\$\{{({_WITHHELD})\}}")
_FLAG_ABBREVIATION = re.compile(r"--(?:api(?:-ke?|-)?|ap|hf-t(?:o|ok|oke)?)")


def is_secret(key: str, value: str = "") -> bool:
    """Whether a variable, flag or JSON key is secret, by its name or by what its value holds."""
    name = _WORD_BREAK.sub("_", key).upper()
    by_name = _SECRET_NAME.search(name) and not _HARMLESS_NAME.search(name)
    return bool(by_name or (value and _spans_in(value)))


def secret_spans(words: Sequence[str]) -> list[list[Span]]:
    """For each word of a command, the parts of it that are secret."""
    found, after_secret_flag = [], False
    for word in words:
        name, equals, value = word.partition("=")
        named = bool(re.fullmatch(r"[\w.+-]+", name)) and (
            is_secret(name.rstrip("+")) or bool(_FLAG_ABBREVIATION.fullmatch(name))
        )
        if after_secret_flag and not word.startswith("-"):
            found.append([(0, len(word))] if word else [])
            continue
        after_secret_flag = named and word.startswith("-") and not equals
        found.append([(len(name) + 1, len(word))] if named and value else _spans_in(word))
    return found


def secrets_in(words: Sequence[str]) -> list[str]:
    """The secrets in a command: after a flag, in KEY=VALUE, in a URL and in JSON."""
    spans = zip(words, secret_spans(words), strict=True)
    found = [word[start:end] for word, parts in spans for start, end in parts]
    # A word may be a whole command, as after `sh -c`.
    found += [word[start:end] for word in words if " " in word for start, end in _spans_in(word)]
    logins = [login for word in words for url in _URL_LOGINS for login in url.findall(word)]
    passwords = [password for login in logins if (password := login.partition(":")[2])]
    return list(dict.fromkeys([*found, *passwords]))


def withhold(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Moves secrets out of a command, which every user can list, into variables for `restore`."""
    public, variables = [], dict[str, str]()
    for word, spans in zip(words, secret_spans(words), strict=True):
        for start, end in reversed(spans):
            name = Variable.FLAG_SECRET.format(len(variables) + 1)
            variables[name] = word[start:end]
            word = f"{word[:start]}${{{name}}}{word[end:]}"
        public.append(word)
    return public, variables


def restore(words: Sequence[str], env: Mapping[str, str]) -> list[str]:
    def secret(placeholder: re.Match[str]) -> str:
        if placeholder[1] not in env:
            raise BadInputError(f"the command needs a secret in {placeholder[1]}; export it")
        return env[placeholder[1]]

    return [_STAND_IN.sub(secret, word) for word in words]


def withheld(env: Mapping[str, str]) -> list[str]:
    return [value for name, value in env.items() if re.fullmatch(_WITHHELD, name)]


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """Hides these secrets, however they are escaped, and whatever else is marked as one."""
    known = _pattern(tuple(secrets))
    spans = [match.span() for match in known.finditer(text)] if known else []
    for start, end in reversed(_merged([*spans, *_spans_in(text)])):
        text = text[:start] + HIDDEN + text[end:]
    return text


def redact_object(tree: Mapping[str, Any], secrets: Sequence[str] = ()) -> dict[str, Any]:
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


def _spans_in(text: str) -> list[Span]:
    spans = [match.span(1) for pattern in _LOGINS for match in pattern.finditer(text)]
    position = 0
    while name := _NAME.search(text, position):
        position = name.end()
        if _PLACEHOLDER.match(text, name.start()):
            continue
        value = is_secret(name[name.lastindex or 0]) and _VALUE.match(text, position)
        if value and value[value.lastindex or 0] not in ("", "null", "None", "true", "false"):
            spans.append(value.span(value.lastindex or 0))
            position = value.end()
    return _merged(spans)


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


@lru_cache(maxsize=16)
def _pattern(secrets: tuple[str, ...]) -> re.Pattern[str] | None:
    forms = {form for secret in secrets for form in _spellings(secret) if form.strip()}
    patterns = [
        re.escape(form)
        if len(form) >= _WHOLE_WORD_BELOW
        else rf"{_WORD_START}{re.escape(form)}(?!\w)"
        for form in sorted(forms, key=len, reverse=True)
    ]
    return re.compile("|".join(patterns)) if patterns else None


def _spellings(secret: str) -> Iterator[str]:
    """Every escaped form of a secret, and of any that it holds, as a URL holds its password."""
    for text in (secret, unquote(secret), *secrets_in([secret])):
        data = text.encode(errors="surrogateescape")
        yield from (text, quote(data), quote(data, safe=""), quote_plus(data))
        yield from (json.dumps(text)[1:-1], repr(text)[1:-1])

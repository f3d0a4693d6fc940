"""A profile: entries from a file, the environment and the command line, checked key by key."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from vllm_ds4_overlay.bundled import bundled
from vllm_ds4_overlay.errors import BadInputError
from vllm_ds4_overlay.launch import keys
from vllm_ds4_overlay.launch.entries import Entry, Layer, is_secret, read_arguments, read_file
from vllm_ds4_overlay.launch.keys import FIELD_OF_KEY, Settings
from vllm_ds4_overlay.launch.values import SWITCHES

_NODE_KEY = re.compile(r"NODE_?(\d{1,4})_(.+)")
_MOST_LISTED = 12

Slot = tuple[int | None, str]
"""The node (None for all), and a field of `Settings` or the name of a passed variable."""


@dataclass(frozen=True)
class Profile:
    name: str
    entries: Mapping[Slot, Entry] = field(repr=False)

    def entry(self, name: str, node: int | None = None) -> Entry | None:
        own, shared = self.entries.get((node, name)), self.entries.get((None, name))
        return own or shared

    def settings(self, node: int | None = None) -> Settings:
        written = {n: e.value.strip() for n, e in self._for(node).items() if n.islower()}
        return Settings.model_validate(written)

    def passed(self, node: int) -> dict[str, str]:
        """The variables that go to a node's environment as they are."""
        return {n: _value(n, e) for n, e in self._for(node).items() if not n.islower()}

    def overridden(self, entries: Iterable[Entry]) -> "Profile":
        entries = list(entries)
        _refuse_unknown(entries)
        merged = dict(self.entries)
        for entry in entries:
            slot = _slot(entry)
            value, earlier = _value(slot[1], entry), merged.get(slot)
            if earlier and earlier.layer == entry.layer and _value(slot[1], earlier) != value:
                raise entry.error(f"contradicts {earlier}; keep one of them")
            merged[slot] = entry
        # An empty value unsets a key: NCCL reads an empty variable as 0.
        return Profile(self.name, {slot: e for slot, e in merged.items() if e.value.strip()})

    def _for(self, node: int | None) -> dict[str, Entry]:
        scopes = (None, node)
        return {name: e for at in scopes for (n, name), e in self.entries.items() if n == at}


def load_profile(
    name_or_path: str, overrides: Sequence[str] = (), environment: Mapping[str, str] = {}
) -> Profile:
    """`overrides` are KEY=VALUE. Keys found in `environment` rank between them and the file."""
    path = find_profile(name_or_path)
    inherited = [
        Entry(key, value, "environment", Layer.ENVIRONMENT)
        for key, value in environment.items()
        if value and key.isupper() and _is_inherited(key)
    ]
    try:
        written = read_file(path)
    except OSError as error:
        raise BadInputError(f"cannot read the profile {path}: {error.strerror}") from None
    if not written and not overrides:
        raise BadInputError(f"{path} holds no KEY=VALUE line; `vllm-ds4 profiles` lists the keys")
    return Profile(path.stem, {}).overridden([*written, *inherited, *read_arguments(overrides)])


def bundled_profiles() -> dict[str, Path]:
    return {path.stem: path for path in sorted(bundled("profiles").glob("*.env"))}


def find_profile(name_or_path: str) -> Path:
    known, path = bundled_profiles(), Path(name_or_path)
    if name_or_path in known and not path.is_file():
        return known[name_or_path]
    if len(name_or_path) < 4096 and path.exists():
        return path
    if path.name == name_or_path and path.stem in known:
        return known[path.stem]
    shown = name_or_path.partition("=")[0]
    raise BadInputError(
        f"{shown!r} is neither a file nor a bundled profile{_guess(path.stem, known)}. "
        "`vllm-ds4 profiles` lists them"
    )


def _is_inherited(key: str) -> bool:
    """HOST is the machine's name in csh, zsh and conda; other variables are inherited anyway."""
    node, name = _split(key)
    ours = name in FIELD_OF_KEY and name not in ("HOST", "ADDRESS", "SSH")
    return ours or (node is not None and _is_known(name))


def _split(key: str) -> tuple[int | None, str]:
    key = key.upper().replace("-", "_")
    match = _NODE_KEY.fullmatch(key)
    return (int(match[1]), match[2]) if match else (None, key)


def _is_known(name: str) -> bool:
    return name in FIELD_OF_KEY or name.startswith(keys.PASSED_PREFIXES)


def _slot(entry: Entry) -> Slot:
    node, key = _split(entry.key)
    name = FIELD_OF_KEY.get(key, key)
    if node is not None and key in FIELD_OF_KEY and not keys.is_per_node(name):
        raise entry.error(f"must be the same on every node, or they hang; write {key} alone")
    return node, name


def _refuse_unknown(entries: Sequence[Entry]) -> None:
    foreign = [entry for entry in entries if _split(entry.key)[1] in keys.FOREIGN]
    if foreign:
        listed = [
            f"{e.key} ({'; '.join(filter(None, (e.place.rpartition(', ')[2], instead)))})"
            for e in foreign[:_MOST_LISTED]
            for instead in [keys.FOREIGN[_split(e.key)[1]]]
        ]
        raise BadInputError(
            f"{foreign[0].place.rpartition(', ')[0] or foreign[0].place}: these keys belong to "
            f"another launcher, for its container and its patches: {', '.join(listed)}.\n"
            "Remove them; this package pads the model by itself."
        )
    for entry in entries:
        if not _is_known(name := _split(entry.key)[1]):
            prefix, _, rest = name.partition("_")
            candidates = [*FIELD_OF_KEY, *(p + rest for p in keys.PASSED_PREFIXES if p[-1] == "_")]
            guess = _guess(name, FIELD_OF_KEY) or (
                _guess(name, candidates) if _guess(f"{prefix}_", keys.PASSED_PREFIXES) else ""
            )
            raise entry.error(f"is not a key{guess}. `vllm-ds4 profiles` lists the keys")


def _guess(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.66)
    return f" (did you mean {close[0]}?)" if close else ""


def _value(name: str, entry: Entry) -> Any:
    text = entry.value.strip()
    if not text:
        return None
    if not name.islower():
        return _passed_value(name, entry.value)
    try:
        return getattr(Settings.model_validate({name: text}), name)
    except ValidationError as errors:
        error = errors.errors()[0]
    advice = error["msg"].removeprefix("Value error, ").replace("Input should be", "it must be")
    if error["type"] == "literal_error":
        advice += _guess(str(error["input"]), re.findall("'(.+?)'", advice))
    shown = "" if name in ("api_key", "extra_args") else f" {text[:60]!r}"
    raise entry.error(f"cannot be{shown or ' read'}: {advice}")


def _passed_value(name: str, text: str) -> str:
    if is_secret(name) or not name.startswith(("NCCL_", "VLLM_", "GLOO_", "DS4_")):
        return text
    # NCCL and most of vLLM read only 1 and 0, and NCCL takes a space as part of a name.
    if text.strip().lower() in ("true", "false"):
        return str(int(SWITCHES[text.strip().lower()]))
    return re.sub(r"\s*,\s*", ",", text.strip()) if not name.startswith("VLLM_") else text

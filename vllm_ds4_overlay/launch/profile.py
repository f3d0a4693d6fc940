"""A profile: entries from a file, the environment and the command line, checked key by key."""

import os
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from vllm_ds4_overlay.bundled import bundled
from vllm_ds4_overlay.errors import BadInputError
from vllm_ds4_overlay.launch import keys
from vllm_ds4_overlay.launch.entries import Entry, Layer, read_arguments, read_file
from vllm_ds4_overlay.launch.keys import FIELD_OF_KEY, Settings
from vllm_ds4_overlay.launch.secrets import is_secret
from vllm_ds4_overlay.launch.values import did_you_mean, guess, home_expanded

_NODE_KEY = re.compile(r"NODE_?(\d{1,4})_(.+)")
_LISTS = ("_HCA", "_IFNAME", "_SUBSYS", "_ALGO", "_PROTO")
_READS_ONLY_TRUE = ("VLLM_DEBUG_LOG_API_SERVER_RESPONSE",)

Slot = tuple[int | None, str]
"""The node (None for all), and a field of `Settings` or the name of a passed variable."""


@dataclass(frozen=True)
class Profile:
    name: str
    entries: Mapping[Slot, Entry] = field(repr=False)
    referenced: frozenset[str] = frozenset()  # the variables that it read from the environment

    def entry(self, name: str, node: int | None = None) -> Entry | None:
        return self._for(node).get(name)

    def settings(self, node: int | None = None) -> Settings:
        written = {n: e.value.strip() for n, e in self._for(node).items() if n.islower()}
        return Settings.model_validate(written)

    def passed(self, node: int) -> dict[str, str]:
        """The variables that go to a node's environment as they are."""
        return {n: _value(n, e) for n, e in self._for(node).items() if not n.islower()}

    def overridden(self, entries: Iterable[Entry]) -> "Profile":
        entries = list(entries)
        _refuse_foreign(entries)
        merged = dict(self.entries)
        for entry in entries:
            _refuse_unknown(entry)
            slot = _slot(entry)
            value, earlier = _value(slot[1], entry), merged.get(slot)
            if earlier and earlier.layer == entry.layer and _value(slot[1], earlier) != value:
                raise entry.error(f"contradicts {earlier}; keep one of them")
            merged[slot] = entry
        # An empty value unsets a key: NCCL reads an empty variable as 0.
        kept = {slot: e for slot, e in merged.items() if e.value.strip()}
        return Profile(self.name, kept, self.referenced.union(*(e.referenced for e in entries)))

    def _for(self, node: int | None) -> dict[str, Entry]:
        """A node's own value wins over a shared one of its layer, but not over an override."""
        held = [
            (e.layer, n is not None, name, e)
            for (n, name), e in self.entries.items()
            if n in (None, node)
        ]
        return {name: entry for _, _, name, entry in sorted(held, key=lambda row: row[:3])}


def load_profile(
    name_or_path: str | None, overrides: Sequence[str] = (), environment: Mapping[str, str] = {}
) -> Profile:
    """`overrides` are KEY=VALUE. Keys found in `environment` rank between them and the file."""
    path = None if name_or_path is None else find_profile(name_or_path)
    written = read_file(path) if path else []
    # A search path in a file is usually the environment's own, made longer.
    named = (_split(entry.key)[1] for entry in written)
    in_file = {name for name in named if _is_known(name) and not name.endswith("PATH")}
    inherited = [
        Entry(key, value, "environment", Layer.ENVIRONMENT, frozenset([key]))
        for key, value in environment.items()
        if value and key.isupper() and _is_inherited(key, value, in_file)
    ]
    entries = [*written, *inherited, *read_arguments(overrides)]
    if not entries:
        raise BadInputError(
            f"{path or 'the environment'} sets no key; `vllm-ds4 profiles` lists profiles and keys"
        )
    return Profile(path.stem if path else "environment", {}).overridden(entries)


def bundled_profiles() -> dict[str, Path]:
    return {path.stem: path for path in sorted(bundled("profiles").glob("*.env"))}


def describe_bundled() -> list[dict[str, str]]:
    """The first line of each says what it is for, and the second whether it has been run."""
    described = []
    for name, path in bundled_profiles().items():
        about, run = (line.strip("# .") for line in path.read_text().splitlines()[:2])
        described.append(
            {"name": name, "about": about, "run": run.partition(": ")[2], "path": str(path)}
        )
    return described


def find_profile(name_or_path: str) -> Path:
    known, path = bundled_profiles(), Path(name_or_path)
    name = name_or_path.removesuffix(".env")
    if name in known and not path.is_file():
        return known[name]
    if os.path.exists(path):  # noqa: PTH110  Path's own raises on a name that is too long
        return path
    if "=" in name:
        raise BadInputError("name a profile before any KEY=VALUE; `vllm-ds4 profiles` lists them")
    raise BadInputError(
        f"{name_or_path[:200]!r} is neither a file nor a bundled profile"
        f"{did_you_mean(guess(path.stem, known))}. `vllm-ds4 profiles` lists them"
    )


def _is_inherited(key: str, value: str, in_file: Container[str]) -> bool:
    """Variables that are only passed on are inherited anyway, unless the file would hide them."""
    node, name = _split(key)
    if key == "HOST":  # also the machine's name in csh, and a compiler's in conda
        return re.fullmatch(r"[\d.]+|.*:.*|localhost", value) is not None
    if node is None:
        return name not in ("ADDRESS", "SSH") and (name in FIELD_OF_KEY or name in in_file)
    return _is_known(name)


def _split(key: str) -> tuple[int | None, str]:
    key = key.upper().replace("-", "_")
    match = _NODE_KEY.fullmatch(key)
    return (int(match[1]), match[2]) if match else (None, key)


def _is_known(name: str) -> bool:
    return name in FIELD_OF_KEY or name.startswith(keys.PASSED_PREFIXES)


def _slot(entry: Entry) -> Slot:
    node, key = _split(entry.key)
    name = FIELD_OF_KEY.get(key, key)
    if node is not None and node >= keys.MAX_NODES:
        raise entry.error(f"is for node {node}; nodes are numbered 0 to {keys.MAX_NODES - 1}")
    if node is not None and key in FIELD_OF_KEY and not keys.is_per_node(name):
        raise entry.error(f"must be the same on every node, or they hang; write {key} alone")
    return node, name


def _refuse_foreign(entries: Sequence[Entry]) -> None:
    foreign = {key: e for e in entries if (key := _split(e.key)[1]) in keys.FOREIGN}
    if not foreign:
        return
    source = next(iter(foreign.values())).place.rpartition(", line ")[0]
    listed = [
        f"{key} ({entry.place.removeprefix(f'{source}, ')}{keys.FOREIGN[key]})"
        for key, entry in foreign.items()
    ]
    raise BadInputError(
        f"{source or 'the profile'} has keys that belong to another launcher's container and "
        f"patches: {', '.join(listed)}.\nRemove them; this package pads the model by itself."
    )


def _refuse_unknown(entry: Entry) -> None:
    name = _split(entry.key)[1]
    if name in FIELD_OF_KEY or name in keys.OUR_VARIABLES:
        return
    if _is_known(name):  # any such variable is passed on, unless it is one of ours misspelt
        if not (meant := guess(name, [*FIELD_OF_KEY, *keys.OUR_VARIABLES], likeness=0.88)):
            return
    else:
        start, _, rest = name.partition("_")
        prefix = guess(f"{start}_", keys.PASSED_PREFIXES, likeness=0.75) if rest else ""
        meant = guess(name, FIELD_OF_KEY) or guess(name, FIELD_OF_KEY if len(name) < 4 else (), 0.5)
        meant = meant or (prefix and f"{prefix.rstrip('_')}_{rest}")
    raise entry.error(f"is not a key{did_you_mean(meant)}. `vllm-ds4 profiles` lists the keys")


def _value(name: str, entry: Entry) -> Any:
    text = entry.value.strip()
    if not text:
        return None
    if not name.islower():
        return _passed_value(name, entry.value)
    try:
        return getattr(Settings.model_validate({name: text}), name)
    except ValidationError as errors:
        advice = errors.errors()[0]["msg"].removeprefix("Value error, ")
    shown = "read" if name in ("api_key", "extra_args") else repr(text[:60])
    raise entry.error(f"cannot be {shown}: {advice.replace('Input should be', 'it must be')}")


def _passed_value(name: str, text: str) -> str:
    if is_secret(name):
        return text
    if name.startswith(("NCCL_", "VLLM_", "HF_", "DS4_")) and name not in _READS_ONLY_TRUE:
        # NCCL and most of vLLM read only 1 and 0.
        text = {"true": "1", "false": "0"}.get(text.strip().lower(), text)
    if name.endswith(_LISTS):  # NCCL would take a space for part of a name
        text = re.sub(r"\s*,\s*", ",", text.strip())
    return home_expanded(text)

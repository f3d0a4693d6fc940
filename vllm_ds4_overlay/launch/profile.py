"""A profile: entries from a file, the environment and the command line, checked key by key."""

import os
import re
import shlex
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from vllm_ds4_overlay.base.bundled import bundled
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.secrets import is_secret, redact, secrets_in
from vllm_ds4_overlay.base.values import SWITCHES, did_you_mean, guess, home_expanded
from vllm_ds4_overlay.launch import keys
from vllm_ds4_overlay.launch.entries import Entry, read_arguments, read_file
from vllm_ds4_overlay.launch.environment import key_entries
from vllm_ds4_overlay.launch.keys import FIELD_OF_KEY, Settings, is_known, split_key
from vllm_ds4_overlay.launch.unknown_keys import refuse_unknown
from vllm_ds4_overlay.launch.vllm_options import find_option, flag_of_key

_LISTS = ("_HCA", "_IFNAME", "_SUBSYS", "_ALGO", "_PROTO")
_READS_ONLY_TRUE = ("VLLM_DEBUG_LOG_API_SERVER_RESPONSE",)

Slot = tuple[int | None, str]
"""The node (None for all), and a field of `Settings`, a passed variable or a flag of vLLM's."""


@dataclass(frozen=True)
class Profile:
    name: str
    entries: Mapping[Slot, Entry] = field(repr=False)
    referenced: frozenset[str] = frozenset()  # the variables that it read from the environment
    emptied: frozenset[str] = frozenset()  # the keys that an empty value took out
    warnings: tuple[str, ...] = ()  # about its file

    def entry(self, name: str, node: int | None = None) -> Entry | None:
        return self._for(node).get(name)

    def entries_of(self, name: str) -> list[Entry]:
        """A key's shared entry, and each node's own."""
        return [entry for (_, key), entry in self.entries.items() if key == name]

    def error(self, fault: str, *names: str, node: int | None = None) -> BadInputError:
        """An error that names each of these keys that is set, with its line."""
        entries = [str(entry) for name in names if (entry := self.entry(name, node))]
        return BadInputError(f"{', '.join(entries) or self.name}: {fault}")

    def value(self, name: str) -> Any:
        """One shared key's typed value, or None if it is not set."""
        return (entry := self.entry(name)) and value_of(name, entry)

    def settings(self, node: int | None = None) -> Settings:
        """Validates one node's keys, or the shared ones. `Deployment` holds the results."""
        held = self._for(node).items()
        return Settings.model_validate({n: e.value.strip() for n, e in held if _is_field(n)})

    def passed(self, node: int) -> dict[str, str]:
        """The variables that go to a node's environment as they are."""
        return {n: value_of(n, e) for n, e in self._for(node).items() if n.isupper()}

    def flag_words(self) -> list[tuple[Entry, Sequence[str]]]:
        """vLLM's flags, from EXTRA_ARGS and from keys that are named after one; last wins."""
        held = self._for(None).items()
        found = [(e, value_of(n, e)) for n, e in held if n == "extra_args" or n.startswith("--")]
        return sorted(found, key=lambda pair: (pair[0].layer, pair[0] is self.entry("extra_args")))

    def overridden(self, entries: Iterable[Entry]) -> "Profile":
        entries = list(entries)
        refuse_unknown(entries)
        merged = dict(self.entries)
        for entry in entries:
            slot = _slot(entry)
            value, earlier = value_of(slot[1], entry), merged.get(slot)
            if earlier and earlier.layer == entry.layer and value_of(slot[1], earlier) != value:
                raise entry.error(f"contradicts {earlier}; keep one of them")
            if not earlier or earlier.layer <= entry.layer:
                merged[slot] = entry
        # An empty value is not passed on, since NCCL reads an empty variable as 0.
        kept = {slot: e for slot, e in merged.items() if e.value.strip()}
        referenced = self.referenced.union(*(e.referenced for e in entries))
        emptied = self.emptied.union(split_key(e.key)[1] for e in entries if not e.value.strip())
        return replace(self, entries=kept, referenced=referenced, emptied=emptied)

    def _for(self, node: int | None) -> dict[str, Entry]:
        """One node's entries. Its own wins over a shared one of that layer, but not a higher."""
        held = [
            (e.layer, n is not None, name, e)
            for (n, name), e in self.entries.items()
            if n in (None, node)
        ]
        return {name: entry for _, _, name, entry in sorted(held, key=lambda row: row[:3])}


def load_profile(
    name_or_path: str | None, overrides: Sequence[str] = (), environment: Mapping[str, str] = {}
) -> Profile:
    """Reads a profile. Keys found in `environment` rank between its file and `overrides`."""
    path = None if name_or_path is None else find_profile(name_or_path)
    written = read_file(path) if path else []
    # A search path in a file is usually the environment's own, made longer.
    named = (split_key(entry.key)[1] for entry in written)
    in_file = {name for name in named if is_known(name) and not name.endswith(("PATH", "PRELOAD"))}
    entries = [*written, *key_entries(environment, in_file), *read_arguments(overrides)]
    if not entries:
        raise BadInputError(
            f"{path or 'the environment'} sets no key; `vllm-ds4 profiles` lists profiles and keys"
        )
    warnings = tuple(_exposed_secrets(path, written)) if path else ()
    return Profile(path.stem if path else "environment", {}, warnings=warnings).overridden(entries)


def _exposed_secrets(path: Path, written: Sequence[Entry]) -> Iterator[str]:
    """Warns of the secrets that stand in the file itself, if other users may read it."""

    def holds_secret(entry: Entry) -> bool:
        inherited = [value for name in entry.referenced if (value := os.environ.get(name))]
        secrets = secrets_in([f"{entry.key}={entry.value}"])
        return any(not any(value in secret for value in inherited) for secret in secrets)

    names = dict.fromkeys(entry.key for entry in written if holds_secret(entry))
    if names and path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH):
        yield (
            f"other users can read the secret in {', '.join(names)}; "
            f"run `chmod 600 {shlex.quote(str(path.absolute()))}`"
        )


def bundled_profiles() -> dict[str, Path]:
    return {path.stem: path for path in sorted(bundled("profiles").glob("*.env"))}


def describe_bundled() -> list[dict[str, str]]:
    """Lists the bundled profiles by their first two lines: the purpose, and if it has been run."""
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
    if name in known and not os.path.isfile(path):  # noqa: PTH113  Path's differs by release
        return known[name]
    try:
        path.stat()
        return path
    except PermissionError:
        return path  # reading it names the cause
    except (OSError, ValueError):
        pass
    if "=" in name:
        raise BadInputError("name a profile before any KEY=VALUE; `vllm-ds4 profiles` lists them")
    raise BadInputError(
        f"{name_or_path[:200]!r} is neither a file nor a bundled profile"
        f"{did_you_mean(guess(path.stem, known))}. `vllm-ds4 profiles` lists them"
    )


def _is_field(name: str) -> bool:
    return name in Settings.model_fields


def _slot(entry: Entry) -> Slot:
    node, key = split_key(entry.key)
    name = FIELD_OF_KEY.get(key) or flag_of_key(key) or key
    if node is not None and node >= keys.MAX_NODES:
        raise entry.error(f"is for node {node}; nodes are numbered 0 to {keys.MAX_NODES - 1}")
    if node is not None and name != key and name not in keys.PER_NODE:
        raise entry.error(f"must be the same on every node, or they hang; write {key} alone")
    return node, name


def value_of(name: str, entry: Entry) -> Any:
    text = entry.value.strip()
    if not text:
        return None
    if name.startswith("--"):
        return tuple(_flag_words(name, entry))
    if not _is_field(name):
        return _passed_value(name, entry.value)
    try:
        return getattr(Settings.model_validate({name: text}), name)
    except ValidationError as errors:
        advice = errors.errors()[0]["msg"].removeprefix("Value error, ")
    shown = "read" if name in ("api_key", "extra_args") else repr(redact(text)[:60])
    raise entry.error(f"cannot be {shown}: {advice.replace('Input should be', 'it must be')}")


def _flag_words(flag: str, entry: Entry) -> Iterator[str]:
    (option, on), text = find_option(flag), entry.value.strip()
    if option.takes == "several":
        yield from (flag, *re.split(r"[\s,]+", text))
    elif option.takes != "none":
        yield f"{flag}={home_expanded(text)}"
    elif text.lower() not in SWITCHES:
        raise entry.error(f"cannot be {text[:60]!r}: write 1 or 0")
    elif SWITCHES[text.lower()] == on:
        yield option.name
    else:
        yield from option.negations[:1]


def _passed_value(name: str, text: str) -> str:
    if is_secret(name):
        return text
    if name.startswith(("NCCL_", "VLLM_", "HF_", "DS4_")) and name not in _READS_ONLY_TRUE:
        # NCCL and most of vLLM read only 1 and 0.
        text = {"true": "1", "false": "0"}.get(text.strip().lower(), text)
    if name.endswith(_LISTS):  # NCCL would take a space for part of a name
        text = re.sub(r"\s*,\s*", ",", text.strip())
    return home_expanded(text)

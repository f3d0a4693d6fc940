"""vLLM's flags and variables, as `scripts/list-vllm-options` recorded them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Literal

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.values import did_you_mean, guess


@dataclass(frozen=True)
class Option:
    name: str
    aliases: Sequence[str] = ()
    negations: Sequence[str] = ()
    takes: Literal["none", "one", "optional", "several", "repeated", "unknown"] = "one"
    kind: Literal["text", "count", "number", "size", "json"] = "text"
    choices: Sequence[str] = ()
    fields: Sequence[str] = ()  # of its JSON, where they are known


@dataclass(frozen=True)
class Table:
    release: str
    by_spelling: Mapping[str, Option]
    variables: Sequence[str]
    removed: Sequence[str]


@cache
def table() -> Table:
    listed = json.loads(Path(__file__).with_suffix(".json").read_bytes())
    options = [Option(name, **details) for name, details in listed["flags"].items()]
    by_spelling = {spelt: o for o in options for spelt in (o.name, *o.aliases, *o.negations)}
    return Table(listed["release"], by_spelling, listed["variables"], listed["removed"])


@cache
def is_current() -> bool:
    """Whether the table is of the installed vLLM. If not, what it lacks is left to vLLM."""
    installed = next(iter(metadata.distributions(name="vllm")), None)
    return installed is None or installed.version.startswith(f"{table().release}.")


def find_option(spelt: str) -> tuple[Option, bool]:
    """The option, and whether this spelling turns it on. A long one may be abbreviated."""
    known = table().by_spelling
    longer = [spelt] if spelt in known else [name for name in known if name.startswith(spelt)]
    found = {(known[name].name, name not in known[name].negations) for name in longer}
    if len(found) == 1:
        name, on = found.pop()
        return known[name], on
    if longer:
        raise BadInputError(f"{spelt} could be {' or '.join(longer[:3])}; write it in full")
    if not is_current():
        return Option(spelt, takes="unknown"), True
    raise BadInputError(
        f"{spelt[:60]} is not a flag of vLLM {table().release}"
        f"{did_you_mean(guess(spelt, known, 0.8))}. `vllm serve --help=all` lists them"
    )


def flag_of_key(key: str) -> str | None:
    """The flag that a key is named after, if any: LOAD_FORMAT is --load-format."""
    flag = f"--{key.lower().replace('_', '-')}"
    return flag if flag in table().by_spelling and flag not in ("--help", "--hf-token") else None

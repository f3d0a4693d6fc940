"""The user's own vLLM flags, joined with the profile's so that nothing is said twice."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from vllm_ds4_overlay.errors import BadInputError
from vllm_ds4_overlay.launch.entries import Entry, Layer

Options = Mapping[str, Any]
"""By flag: True for one that stands alone, a dict for JSON, a tuple for a list, None to omit."""

# Flags that are one key's value and nothing more. A user's flag then sets that key, so that the
# launch's URL, sizes and checks stay true.
FLAG_OF_FIELD = {
    "revision": "--revision",
    "served_model_name": "--served-model-name",
    "tp": "--tensor-parallel-size",
    "pp": "--pipeline-parallel-size",
    "dp": "--data-parallel-size",
    "dcp": "--decode-context-parallel-size",
    "moe_backend": "--moe-backend",
    "max_model_len": "--max-model-len",
    "max_num_seqs": "--max-num-seqs",
    "max_batched": "--max-num-batched-tokens",
    "gpu_mem": "--gpu-memory-utilization",
    "graph": "--max-cudagraph-capture-size",
    "host": "--host",
    "port": "--port",
    "nnodes": "--nnodes",
    "node_rank": "--node-rank",
    "master_addr": "--master-addr",
    "master_port": "--master-port",
}
_SECRET_FLAGS = {"--api-key": "API_KEY", "--hf-token": "HF_TOKEN"}
_KEY_OF_FLAG = {flag: name.upper() for name, flag in FLAG_OF_FIELD.items()}
_KEY_OF_FLAG |= {"--model": "MODEL", **_SECRET_FLAGS}
SPECULATIVE = "--speculative-config"
_SHORT = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-cc": "--compilation-config",
    "-sc": SPECULATIVE,
}
_SPECULATION = {
    "--spec-method": "method",
    "--spec-model": "model",
    "--spec-tokens": "num_speculative_tokens",
}


@dataclass(frozen=True)
class Flag:
    name: str  # the long form, with dashes
    path: str  # what follows the dot in --compilation-config.cudagraph_mode
    values: tuple[str, ...] = field(repr=False)
    words: tuple[str, ...] = field(repr=False)  # as given


def read_flags(words: Sequence[str]) -> list[Flag]:
    groups: list[list[str]] = []
    for word in words:
        if word.startswith("-") and not word[1:2].isdigit():
            groups.append([word])
        elif groups:
            groups[-1].append(word)
        else:
            raise BadInputError("vLLM's flags must start with a flag; KEY=VALUE goes before --")
    return [_flag(group) for group in groups]


def _flag(words: list[str]) -> Flag:
    spelt, equals, value = words[0].partition("=")
    name, _, path = spelt.partition(".")
    name = name.replace("_", "-")
    # argparse takes abbreviations, such as --tensor-parallel; nor may a secret slip through as one.
    longer = [flag for flag in _KEY_OF_FLAG if flag.startswith(name)]
    name = longer[0] if len(longer) == 1 and len(name) > len("--hf") else name
    values = (value, *words[1:]) if equals else tuple(words[1:])
    return Flag(_SHORT.get(name, name), path, values, tuple(words))


def as_entries(flags: Sequence[Flag]) -> tuple[list[Entry], list[Flag]]:
    """The flags that set a key, as entries, and the others."""
    entries, others = {}, []
    for flag in flags:
        key = _KEY_OF_FLAG.get(flag.name)
        if flag.name in _SECRET_FLAGS and len(flag.values) != 1:
            raise BadInputError(f"{flag.name} must have one value; or set {key} instead")
        if key is None or not _is_plain(flag):
            others.append(flag)
        else:
            entries[key] = Entry(key, flag.values[0], f"flag {flag.name}", Layer.FLAGS)
    return list(entries.values()), others


def _is_plain(flag: Flag) -> bool:
    """vLLM has spellings of its own for lengths: auto, -1, and 1m for a decimal million."""
    sized = flag.name in ("--max-model-len", "--max-num-batched-tokens")
    return len(flag.values) == 1 and (flag.values[0].isdigit() or not sized)


def speculation(flags: Sequence[Flag]) -> dict[str, Any]:
    """What the user's flags put in --speculative-config."""
    config: dict[str, Any] = {}
    for flag in (flag for flag in flags if flag.values):
        if key := _SPECULATION.get(flag.name):
            config[key] = flag.values[0]
        elif flag.name == SPECULATIVE and flag.path:
            config[flag.path] = flag.values[0].strip('"')
        elif flag.name == SPECULATIVE:
            config |= _json_object(flag)
    return {key.replace("-", "_"): value for key, value in config.items()}


def _json_object(flag: Flag) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(flag.values[0]), dict):
            return found
    raise BadInputError(f"{flag.name} must be a JSON object; put single quotes around it")


def command_line(options: Options, flags: Sequence[Flag]) -> list[str]:
    """A user's flag replaces ours of the same name; a dotted one adds to our JSON."""
    replaced = {flag.name.replace("--no-", "--", 1) for flag in flags if not flag.path}
    dotted = {flag.name: flag.words[0].partition(".")[0] for flag in flags if flag.path}
    taken = {_SPECULATION[flag.name] for flag in flags if flag.name in _SPECULATION}
    words: list[str] = []
    for name, value in options.items():
        if value is None or name.replace("--no-", "--", 1) in replaced:
            continue
        if name == SPECULATIVE:  # vLLM refuses to be told one of these twice
            value = {key: item for key, item in value.items() if key not in taken}
        if isinstance(value, dict) and name in dotted:
            # vLLM merges dotted flags with each other, but lets them wipe out a whole JSON one.
            words += [f"{dotted[name]}.{key}={json.dumps(item)}" for key, item in value.items()]
        elif isinstance(value, dict):
            words += [name, json.dumps(value, separators=(",", ":"))]
        elif isinstance(value, tuple):
            words += [name, *map(str, value)]
        else:
            words += [name] if value is True else [name, str(value)]
    return [*words, *(word for flag in flags for word in flag.words)]

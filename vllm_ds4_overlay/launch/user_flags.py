"""The vLLM flags that a user gave, and how they rank against the profile's keys."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.launch.entries import Entry, Layer
from vllm_ds4_overlay.launch.flags import (
    COMPILATION,
    SPECULATIVE,
    Options,
    merged,
    read_options,
    repeated,
)
from vllm_ds4_overlay.launch.keys import FIELD_OF_KEY
from vllm_ds4_overlay.launch.profile import Profile, value_of
from vllm_ds4_overlay.launch.vllm_options import flag_of_key

# A key and a flag of one name, in any of the key's spellings, are one setting.
FLAG_OF_FIELD = {name: flag for key, name in FIELD_OF_KEY.items() if (flag := flag_of_key(key))}
# A user's flag sets its key, so that the launch's URL, sizes and checks stay true. These flags take
# values that their keys do not.
_WIDER_THAN_THEIR_KEYS = ("kv_cache_dtype", "kv_cache_memory", "numa_bind")
_KEY_OF_FLAG = {
    **{flag: n.upper() for n, flag in FLAG_OF_FIELD.items() if n not in _WIDER_THAN_THEIR_KEYS},
    "--decode-context-parallel-size": "DCP",
    "--hf-token": "HF_TOKEN",
}
# Flags and JSON fields that stay as they are, and the keys whose place they take.
_REPLACED_KEYS = {
    ("--kv-cache-dtype", ""): ("kv_cache_dtype",),
    ("--kv-cache-memory-bytes", ""): ("kv_cache_memory",),
    ("--served-model-name", ""): ("served_model_name",),
    ("--numa-bind", ""): ("numa_bind",),
    ("--numa-bind-nodes", ""): ("numa_nodes",),
    ("--cudagraph-capture-sizes", ""): ("graph",),
    (COMPILATION, "cudagraph_mode"): ("cudagraph_mode",),
    (SPECULATIVE, "method"): ("mode",),
    (SPECULATIVE, "num_speculative_tokens"): ("mtp_tokens", "dspark_tokens", "draft_tokens"),
    (SPECULATIVE, "draft_sample_method"): ("draft_sample_method",),
    (SPECULATIVE, "moe_backend"): ("draft_moe_backend",),
}


def apply_flags(profile: Profile, words: Sequence[str]) -> tuple[Profile, Options, list[str]]:
    """Returns the profile with the keys that flags set, the other flags, and warnings.

    A flag ranks just above the keys of its own source, and below those of a later source.
    """
    options: dict[str, Any] = {}
    warnings: list[str] = []
    for source, flags in (*profile.flag_words(), (None, words)):
        try:
            given = read_options(flags)
        except BadInputError as error:
            raise BadInputError(f"{source}: {error}" if source else str(error)) from None
        warnings += (f"{flag} is given twice, and the last one wins" for flag in repeated(flags))
        entries = list(_take_entries(given, source))
        if source:
            warnings += _overridden(profile, source, entries, given)
        profile, options = profile.overridden(entries), merged(options, given)
    if profile.entry("max_model_len") and profile.value("max_model_len") is None:
        options["--max-model-len"] = "auto"
    keys = {slot: entry for slot, entry in profile.entries.items() if slot[1][:2] != "--"}
    return replace(profile, entries=keys), options, warnings


def _take_entries(given: dict[str, Any], source: Entry | None) -> Iterator[Entry]:
    """Removes from `given` the flags that set a key."""
    for flag, key in _KEY_OF_FLAG.items():
        if flag not in given:
            continue
        values = given[flag] if isinstance(given[flag], tuple) else (given[flag],)
        if key == "API_KEY" and len(values) > 1:
            raise BadInputError(f"{flag} must have one value; or set {key} instead")
        if key == "SERVED_MODEL_NAME" and any(re.search(r"[\s,]", str(v)) for v in values):
            continue  # the key would part such a name in two
        if given.pop(flag) is True and key == "HF_TOKEN":
            continue  # alone, it means the token of `hf auth login`, which is the default
        place = f"{source.place}, flag {flag}" if source else f"flag {flag}"
        layer = Layer(source.layer + 1) if source else Layer.FLAGS
        yield Entry(key, " ".join(map(str, values)), place, layer)


def _overridden(
    profile: Profile, source: Entry, entries: Sequence[Entry], given: Options
) -> Iterator[str]:
    for entry in entries:
        name = FIELD_OF_KEY.get(entry.key, entry.key)
        for key in profile.entries_of(name):
            if key.layer == source.layer and value_of(name, key) != value_of(name, entry):
                yield f"{entry} replaces {key}; keep one of them"
    for (flag, field), names in _REPLACED_KEYS.items():
        value = given.get(flag)
        if value is None or (field and not (isinstance(value, dict) and field in value)):
            continue
        spelt = f"{flag}.{field}" if field else flag
        for key in (key for name in names for key in profile.entries_of(name)):
            if key.layer > source.layer:
                raise key.error(f"would lose to {spelt} in {source}; change it there")
            if key.layer == source.layer:
                yield f"{spelt} in {source} replaces {key}; keep one of them"

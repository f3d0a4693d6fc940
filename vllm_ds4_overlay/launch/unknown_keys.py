"""Keys that a profile does not have: what to write instead, said for all of them at once."""

import re
from collections.abc import Iterable, Sequence

from vllm_ds4_overlay.base.values import did_you_mean, guess
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.launch import keys
from vllm_ds4_overlay.launch.entries import Entry
from vllm_ds4_overlay.launch.vllm_options import flag_of_key, table

_MOST_NAMED = 200
_SLIP = 0.72  # the likeness of two words that differ by one slip of a finger
_OF_A_WORKER = re.compile(r"WORKER(\d{0,2})_(.+)")


def refuse_unknown(entries: Sequence[Entry]) -> None:
    """Refuses every unknown key in one message, so that a file is mended in one pass."""
    unknown = [(e, advice) for e in entries if (advice := _advice(e.key)) is not None]
    if not unknown:
        return
    (first, advice), *rest = unknown
    others = [f"{entry.key}{advice}" for entry, advice in rest[:_MOST_NAMED]]
    others += [f"{len(rest) - _MOST_NAMED} more"] * (len(rest) > _MOST_NAMED)
    also = f", nor {'is' if len(rest) == 1 else 'are'} {', '.join(others)}" if rest else ""
    raise first.error(
        f"is not a key{advice}{also}. Rename or remove {'them' if rest else 'it'}; "
        "`vllm-ds4 profiles` lists the keys"
    )


def _advice(key: str) -> str | None:
    """What to say after an unknown key, which may be nothing. None for a known key."""
    name = keys.split_key(key)[1]
    if name in keys.FIELD_OF_KEY or name in Variable or flag_of_key(name):
        return None
    if name.startswith(f"{Variable.SUPERVISE}_"):
        return " (`supervise` reads it only from its environment)"
    if instead := keys.FOREIGN.get(name) or _of_a_worker(name):
        return f" ({instead})"
    if keys.is_known(name):  # any such variable is passed on, unless it is one of ours misspelt
        meant = guess(name, [*keys.FIELD_OF_KEY, *map(str, Variable)], likeness=0.88)
        return did_you_mean(meant) or None
    start, _, rest = name.partition("_")
    prefixes = (p[:-1] for p in keys.PASSED_PREFIXES if rest and p[len(start) :] == "_")
    prefix = next((p for p in prefixes if _is_typo(start, p)), "")
    return did_you_mean(_meant(name) or (prefix and f"{prefix}_{rest}"))


def _of_a_worker(name: str) -> str:
    """The Spark recipes' WORKER_ and WORKER2_ are our NODE1_ and NODE2_."""
    if not (found := _OF_A_WORKER.fullmatch(name)):
        return ""
    key = {"HOST": "SSH", "VLLM_HOST_IP": "ADDRESS", "HF_CACHE": "HF_HOME"}.get(found[2], found[2])
    per_node = keys.FIELD_OF_KEY.get(key) in keys.PER_NODE or keys.is_passed(key)
    return f"use NODE{found[1] or 1}_{key}" if per_node else ""


def _meant(name: str) -> str:
    """The key of which this is a slip. One that only looks alike is another setting."""
    of_flags = (flag[2:].upper().replace("-", "_") for flag in table().by_spelling)
    for known in (keys.FIELD_OF_KEY, filter(flag_of_key, of_flags)):
        if len(found := _slips(name.split("_"), known)) == 1:
            return found[0]
    return ""


def _slips(words: list[str], known: Iterable[str]) -> list[str]:
    def is_slip(theirs: list[str]) -> bool:
        if "".join(words) == "".join(theirs):
            return True
        if len(words) != len(theirs):  # a word in the middle may be left out, as in MAX_SEQS
            shorter = (theirs[:n] + theirs[n + 1 :] for n in range(1, len(theirs) - 1))
            return "_".join(theirs) in keys.FIELD_OF_KEY and words in shorter
        (ours, other), *more = (p for p in zip(words, theirs, strict=True) if p[0] != p[1])
        return not more and _is_typo(ours, other)

    return [key for key in known if is_slip(key.split("_"))]


def _is_typo(word: str, of: str) -> bool:
    return len(word) > 2 and word[0] == of[0] and bool(guess(word, [of], _SLIP))

"""The kinds of speculative draft, and the check that a checkpoint holds the one asked for."""

from collections.abc import Mapping
from enum import StrEnum


class Draft(StrEnum):
    MTP = "mtp"
    DSPARK = "dspark"

    @property
    def label(self) -> str:
        return "MTP" if self is Draft.MTP else "DSpark"

    @property
    def usual_tokens(self) -> int:
        return 2 if self is Draft.MTP else 5


# How to ask for what a checkpoint holds: of vLLM, in a profile, and of `plan` and `verify`.
Fixes = Mapping[Draft | None, str]
FIX_BY_FLAG: Fixes = {None: "drop --speculative-config"} | {
    draft: f'use "method": "{draft}" in --speculative-config' for draft in Draft
}
MODE_OF_DRAFT = {None: "standard-mtp0", Draft.MTP: "standard-mtp2", Draft.DSPARK: "dspark"}
FIX_BY_MODE: Fixes = {draft: f"set MODE={mode}" for draft, mode in MODE_OF_DRAFT.items()}
FIX_BY_OPTION: Fixes = {draft: f"use --draft {draft or 'none'}" for draft in (None, *Draft)}


def wrong_draft(wanted: Draft | None, stored: Draft | None, fixes: Fixes) -> str | None:
    """What is wrong, as words that follow the checkpoint's name. None if nothing is."""
    if wanted is None or wanted is stored:
        return None
    holds = f"the {stored.label} draft and no {wanted.label}" if stored else "no draft"
    return f"holds {holds}; {fixes[stored]}"

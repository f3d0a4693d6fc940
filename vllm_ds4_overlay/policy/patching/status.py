"""Finds a vLLM folder, and tells from the content of its files which diffs it holds."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.policy.patching.diffs import Change, Diff, blob_id, bundled_diffs


class PatchState(StrEnum):
    NOT_APPLIED = "not applied"
    APPLIED = "applied"
    PARTLY_APPLIED = "partly applied"  # a run was killed between two files
    DIFFERS = "differs"  # a file is neither the base nor the result, or is missing


@dataclass(frozen=True)
class PatchStatus:
    diff: Diff
    files: dict[str, PatchState]

    @property
    def state(self) -> PatchState:
        states = set(self.files.values())
        if PatchState.DIFFERS in states:
            return PatchState.DIFFERS
        return states.pop() if len(states) == 1 else PatchState.PARTLY_APPLIED

    @property
    def problem(self) -> str | None:
        if self.state is PatchState.PARTLY_APPLIED:
            return f"{self.diff.name} is partly applied; apply it again, or revert it"
        if self.state is not PatchState.DIFFERS:
            return None
        first, *others = (path for path, state in self.files.items() if state is PatchState.DIFFERS)
        more = f" (and {len(others)} more)" if others else ""
        return (
            f"{self.diff.name} does not fit: {first}{more} is not vLLM {self.diff.base}'s file. "
            f"Reinstall vllm=={self.diff.base}, or do without this patch."
        )


def find_vllm(folder: Path | None = None) -> Path:
    """The package folder: the installed one, `folder`, or the one inside it. Imports nothing."""
    if folder is None:
        if (spec := find_spec("vllm")) is None or spec.origin is None:
            raise BadInputError("vLLM is not installed here; name its folder with --vllm")
        return Path(spec.origin).parent.resolve()
    for candidate in (folder / "vllm", folder):
        with suppress(FileNotFoundError, NotADirectoryError):  # but not a refused permission
            (candidate / "model_executor").stat()
            return candidate.resolve()
    raise BadInputError(f"{folder} holds no vLLM; name a folder such as site-packages/vllm")


def statuses(diffs: Sequence[Diff], vllm: Path) -> list[PatchStatus]:
    return [PatchStatus(diff, {c.path: _state(c, vllm) for c in diff.changes}) for diff in diffs]


def is_applied(name: str) -> bool:
    """Whether every file of the vLLM that Python would import is exactly as this diff leaves it."""
    (status,) = statuses(bundled_diffs([name]), find_vllm())
    return status.state is PatchState.APPLIED


def _state(change: Change, vllm: Path) -> PatchState:
    try:
        content = (vllm / change.path).read_bytes()
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return PatchState.DIFFERS
    known = {change.base.blob: PatchState.NOT_APPLIED, change.patched.blob: PatchState.APPLIED}
    return known.get(blob_id(content), PatchState.DIFFERS)

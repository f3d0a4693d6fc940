"""Applies or reverts diffs: all of them or none, and never by writing into an existing file.

Installers link a package's files to their cache. Renaming a new file over the name leaves the
cache, and every other environment made from it, as they were.
"""

import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.policy.patching.diffs import Diff
from vllm_ds4_overlay.policy.patching.status import PatchState, PatchStatus, statuses


def bring_to(goal: PatchState, diffs: Sequence[Diff], vllm: Path) -> list[PatchStatus]:
    """Applies or reverts the diffs, as `goal` says. Returns how they stood before."""
    before = statuses(diffs, vllm)
    if misfit := next((status for status in before if status.state is PatchState.DIFFERS), None):
        raise Ds4Error(f"{misfit.problem} Nothing was changed.")
    forward, contents = goal is PatchState.APPLIED, {}
    for status in before:
        # A diff lists a definition before its uses, so vLLM still runs if we are killed midway.
        for change in status.diff.changes[:: 1 if forward else -1]:
            if status.files[change.path] is not goal:
                path = vllm / change.path
                if not path.parent.resolve().is_relative_to(vllm):
                    raise Ds4Error(
                        f"{path.parent} is linked to a folder outside this vLLM, which others may "
                        "share; install vLLM as a copy. Nothing was changed."
                    )
                contents[path] = change.rewrite(path.read_bytes(), forward=forward)
    try:
        _replace_all(contents)
    except OSError as error:
        raise Ds4Error(
            f"cannot write in {vllm}: {error.strerror}. This needs free space and the rights of "
            "the user who installed vLLM. Nothing was changed."
        ) from error
    return before


def _replace_all(contents: dict[Path, bytes]) -> None:
    with ExitStack() as staging:
        # All that needs space or rights comes first, the way back included.
        staged = [
            (path, _stage(staging, path, content), _stage(staging, path, path.read_bytes()))
            for path, content in contents.items()
        ]
        for path in contents:
            # Bytecode is checked by size and whole seconds at best, so it could outlive its source.
            for bytecode in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
                bytecode.unlink()
        with ExitStack() as undo:
            for path, new, old in staged:
                undo.callback(_put_back, path, new, old)
                new.replace(path)
            undo.pop_all()


def _stage(staging: ExitStack, path: Path, content: bytes) -> Path:
    folder = staging.enter_context(tempfile.TemporaryDirectory(prefix=".ds4-", dir=path.parent))
    (staged := Path(folder, path.name)).write_bytes(content)
    shutil.copymode(path, staged)
    return staged


def _put_back(path: Path, new: Path, old: Path) -> None:
    if not new.exists():  # it has taken the place of `path`
        old.replace(path)

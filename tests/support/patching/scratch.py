"""Scratch copies of the installed vLLM, which itself is never written to."""

import shutil

from vllm_ds4_overlay.policy.patching.diffs import bundled_diffs
from vllm_ds4_overlay.policy.patching.editing import bring_to
from vllm_ds4_overlay.policy.patching.status import PatchState, find_vllm

TOUCHED = [change.path for diff in bundled_diffs() for change in diff.changes]


def touched_files(folder):
    """A vLLM folder with only the files that the diffs change, as they were released."""
    for path in TOUCHED:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(find_vllm() / path, folder / path)
    bring_to(PatchState.NOT_APPLIED, bundled_diffs(), folder)  # the developer may have applied them
    return folder


def importable(folder):
    """The same, with links to all the rest: 11,000 files are slow to copy and to compile."""
    touched_files(folder)
    for own in [folder, *(path for path in folder.rglob("*") if path.is_dir())]:
        for entry in (find_vllm() / own.relative_to(folder)).iterdir():
            if entry.name == "__pycache__":
                shutil.copytree(entry, own / entry.name)
            elif not (own / entry.name).exists():
                (own / entry.name).symlink_to(entry)
    return folder


def snapshot(folder):
    """Every name in it, with its mode and content."""
    return {
        str(path.relative_to(folder)): (path.stat().st_mode, path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
    }

"""`vllm-ds4 patches`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from vllm_ds4_overlay.base.columns import columns
from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.cli.plan import JsonOption
from vllm_ds4_overlay.policy.patching.diffs import bundled_diffs
from vllm_ds4_overlay.policy.patching.editing import bring_to
from vllm_ds4_overlay.policy.patching.status import PatchState, PatchStatus, find_vllm, statuses

Names = Annotated[list[str] | None, typer.Argument(help="Which patches; all if none is named.")]
Folder = Annotated[
    Path | None,
    typer.Option("--vllm", metavar="DIR", help="A vLLM folder, in place of the installed one."),
]


def list_(names: Names = None, folder: Folder = None, as_json: JsonOption = False) -> None:
    """Show each patch, and whether it is applied."""
    _show(names, folder, as_json)


def check(names: Names = None, folder: Folder = None, as_json: JsonOption = False) -> None:
    """Fail unless each patch is wholly applied, or would apply cleanly."""
    if problems := [status.problem for status in _show(names, folder, as_json) if status.problem]:
        raise Ds4Error("\n".join(problems))


def apply(names: Names = None, folder: Folder = None, as_json: JsonOption = False) -> None:
    """Change vLLM's files: all of the patches, or none."""
    _edit(PatchState.APPLIED, names, folder, as_json)


def revert(names: Names = None, folder: Folder = None, as_json: JsonOption = False) -> None:
    """Restore vLLM's files, byte for byte."""
    _edit(PatchState.NOT_APPLIED, names, folder, as_json)


def _edit(goal: PatchState, names: list[str] | None, folder: Path | None, as_json: bool) -> None:
    before = bring_to(goal, bundled_diffs(names or ()), find_vllm(folder))
    _show(names, folder, as_json)
    changed = sum(state is not goal for status in before for state in status.files.values())
    note = f"Files changed: {changed}. Restart vLLM to use them." if changed else "Nothing to do."
    typer.echo(note, err=True)


def _show(names: list[str] | None, folder: Path | None, as_json: bool) -> list[PatchStatus]:
    vllm = find_vllm(folder)
    found = statuses(bundled_diffs(names or ()), vllm)
    if as_json:
        print(json.dumps({"vllm": str(vllm), "patches": [_record(s) for s in found]}, indent=2))
        return found
    print(f"vLLM in {vllm}")
    print(columns([("", one.diff.name, one.state, one.diff.subject) for one in found], "<<<<"))
    return found


def _record(status: PatchStatus) -> dict[str, object]:
    about = {field: value for field, value in vars(status.diff).items() if field != "changes"}
    return about | {"state": status.state, "files": status.files}

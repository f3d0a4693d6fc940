"""Renders docs/hooks.md from the records that the plugin and `vllm-ds4 patches` act on."""

from itertools import groupby
from pathlib import Path

from vllm_ds4_overlay.plugin.hooks import Hook
from vllm_ds4_overlay.plugin.inventory import SCOPES
from vllm_ds4_overlay.policy.patching.diffs import Diff, bundled_diffs

PAGE = Path(__file__).parents[1] / "docs" / "hooks.md"
_OPENING = """\
# Hooks and diffs

A hook wraps one of vLLM's functions in memory. Each outer item below names the change in vLLM that
would make hooks unnecessary. Under it are the wrapped functions, and the reason for each.
`scripts/list-hooks` writes this page."""
_DIFFS = "## Optional [diffs](patches.md)"


def render() -> str:
    scopes = [_scope(scope, hooks) for scope, hooks in SCOPES.items()]
    return "\n\n".join([_OPENING, *scopes, _DIFFS, *map(_diff, bundled_diffs())]) + "\n"


def _scope(scope: str, hooks: tuple[Hook, ...]) -> str:
    lines = [f"## {scope}", ""]
    for until, group in groupby(hooks, key=lambda hook: hook.until):
        lines.append(f"- Until {until}:")
        for reason, alike in groupby(group, key=lambda hook: hook.reason):
            lines.append(f"  - {', '.join(f'`{hook.target}`' for hook in alike)}: {reason}.")
    return "\n".join(lines)


def _diff(diff: Diff) -> str:
    files = ", ".join(f"`vllm/{change.path}`" for change in diff.changes)
    return (
        f"[{diff.name}](../patches/{diff.name}.diff) changes {files} in vLLM {diff.base}. "
        f"It is needed until {diff.until}."
    )


if __name__ == "__main__":
    PAGE.write_text(render())
    print(f"Wrote {PAGE}")

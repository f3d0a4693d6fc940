"""Records a digest of the source of each function of vLLM's that the plugin or a rehearsal wraps.

After an upgrade of vLLM, a test names those that have changed, and so must be read again.
"""

import ast
import hashlib
import inspect
import json
import pkgutil
from importlib.resources import files
from pathlib import Path

RECORD = Path(__file__).parents[1] / "tests" / "support" / "hook_digests.json"
_PLATFORM = "vllm.platforms:current_platform."


def digests() -> dict[str, str]:
    from vllm_ds4_overlay.lab.rehearsal.inside.install import HOOKS
    from vllm_ds4_overlay.plugin.inventory import ALL_HOOKS

    targets = sorted({hook.target for hook in (*ALL_HOOKS, *HOOKS)})
    return {target: _digest(target) for target in targets if target.startswith("vllm.")}


def _digest(target: str) -> str:
    return hashlib.sha256(_source(target).encode()).hexdigest()[:12]


def _source(target: str) -> str:
    if target.startswith(_PLATFORM):  # The hook is for CUDA's, which imports only with a driver.
        tree = ast.parse(text := (files("vllm.platforms") / "cuda.py").read_text())
        name = target.removeprefix(_PLATFORM)
        (method,) = (node for node in ast.walk(tree) if getattr(node, "name", None) == name)
        return ast.get_source_segment(text, method)
    found = pkgutil.resolve_name(target)
    return inspect.getsource(found.fget if isinstance(found, property) else found)


if __name__ == "__main__":
    RECORD.write_text(json.dumps(digests(), indent=2) + "\n")
    print(f"Wrote {RECORD}")

"""Replaces one of vLLM's functions, also where it was imported by name."""

import pkgutil
import sys
from collections.abc import Mapping
from typing import Any


def rebind(replacements: Mapping[str, Any]) -> None:
    """Keys are `module:name`. A name that vLLM no longer has is an error."""
    originals = {target: pkgutil.resolve_name(target) for target in replacements}
    namespaces = [vars(m) for name, m in list(sys.modules.items()) if name.startswith("vllm.")]
    for target, original in originals.items():
        name = target.partition(":")[2]
        for namespace in namespaces:
            if namespace.get(name) is original:
                namespace[name] = replacements[target]

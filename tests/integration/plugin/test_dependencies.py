"""Everything that the plugin uses of vLLM is declared, so that a start can check it."""

import pkgutil
from argparse import Namespace
from collections import deque

import pytest
import torch

from tests.support.plugin import vllm_uses
from vllm_ds4_overlay.models.base import Model

# Names that are used on values whose type mypy does not know, and that are not vLLM's.
OTHERS = {
    *(name for kind in (torch.Tensor, dict, str, deque, type, Namespace) for name in dir(kind)),
    *Model.__annotations__,
    *("architectures", "to_dict", "rope_theta", "hidden_size", "vocab_size"),  # transformers'
    *("index_n_heads", "index_topk", "hc_mult", "weight"),  # a config's, and torch's
    *("args", "state", "safe_load", "cuDriverGetVersion"),
    *("begun", "finished", "tokens", "check", "load_weights"),
}


@pytest.fixture(scope="module")
def declared(zygote):
    """Each dependency's paths, and the attributes by the full name of the class that has them."""

    def read():
        from vllm_ds4_overlay.plugin.inventory import all_dependencies

        paths, attributes = set(), set()
        for one in all_dependencies():
            path, names = one.target.replace(":", ".").rstrip("."), one.attributes
            paths |= {path, *(f"{path}.{name}" for name in names)}
            found = pkgutil.resolve_name(one.target)
            if isinstance(found, type):
                attributes |= {(f"{found.__module__}.{found.__name__}", name) for name in names}
        return paths, attributes

    return zygote.run(read)


def test_every_import_is_declared(declared):
    imported = {name.replace(":", ".") for name in vllm_uses.imported()}
    known = {name for name in imported if any(f"{p}.".startswith(f"{name}.") for p in declared[0])}
    assert len(imported) > 30 and imported - known == set()


def test_every_attribute_is_declared(declared):
    paths, attributes = declared
    names = {part for path in paths for part in path.split(".")} | OTHERS
    used = list(vllm_uses.attributes())
    missing = [
        f"{place} uses {name} of {owner or 'a value with no known type'}"
        for owner, name, place in used
        if not ((owner, name) in attributes if owner else name in names)
    ]
    assert len(used) > 200 and missing == [], "\n".join(missing)

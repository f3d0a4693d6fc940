"""Which vLLM the plugin takes for its own, and what each of its processes must import for that."""

import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.support import ROOT
from vllm_ds4_overlay.policy.vllm_release import SUPPORTED, is_supported


@pytest.mark.parametrize("end", [".0", ".3", ".0rc1", ".1.dev7+gabc123", ".0+fork.cu129"])
def test_every_build_of_the_minor_release_is_supported(end):
    assert is_supported(SUPPORTED + end)


def test_of_other_numbers_only_a_build_without_tags_is_supported():
    assert is_supported("0.1.dev9000+gabc123")
    assert not any(map(is_supported, ["0.1.0", "0.35.1.dev3", "0.360.0", "0.99.0rc1", "1.36.0"]))


def test_pip_installs_the_supported_release_and_no_other():
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (vllm,) = (need for need in map(Requirement, needs) if need.name == "vllm")
    releases = [f"0.{minor}.{patch}" for minor in range(30, 99) for patch in (0, 1)]
    assert list(vllm.specifier.filter(releases)) == list(filter(is_supported, releases))


def test_the_table_of_adapters_imports_neither_torch_nor_vllm():
    code = "import sys, vllm_ds4_overlay.plugin.adapters; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"torch", "vllm"}.isdisjoint(modules)

import importlib.metadata
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]


def test_the_wheel_holds_the_sources_profiles_and_patches(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    for folder in ("csrc", "profiles", "patches"):
        files = [path.relative_to(ROOT) for path in (ROOT / folder).rglob("*") if path.is_file()]
        assert files
        assert {f"vllm_ds4_overlay/{f}" for f in files} <= set(zipfile.ZipFile(wheel).namelist())


def test_installing_beside_vllm_can_upgrade_nothing():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    bounded = [r for r in map(Requirement, project["dependencies"]) if r.specifier]
    assert [requirement.name for requirement in bounded] == ["vllm"]
    assert importlib.metadata.version("vllm") in bounded[0].specifier

"""`scripts/venv` finds the project's Python, whatever `python3` is."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
VERSION = "{}.{}".format(*sys.version_info)


@pytest.fixture
def path(tmp_path):
    """A folder for PATH with the shell's tools, and a `python3` of another version."""
    folder = tmp_path / "my bin"
    folder.mkdir()
    for tool in ("bash", "dirname", "rm"):
        (folder / tool).symlink_to(shutil.which(tool))
    other_python(folder / "python3")
    return folder


def other_python(file):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("#!/bin/sh\necho 3.99\n")
    file.chmod(0o755)


def make(venv, path, **env):
    """pip is given no index, so the script ends where it would install uv."""
    env |= {"PATH": str(path), "PIP_NO_INDEX": "1", "HOME": str(path.parent)}
    command = [ROOT / "scripts/venv", VERSION, venv]
    return subprocess.run(command, env=env, capture_output=True, text=True)


def test_the_version_file_has_no_patch_number():
    assert len((ROOT / ".python-version").read_text().split(".")) == 2


def test_an_environment_of_another_version_is_replaced_and_a_right_one_is_kept(tmp_path, path):
    venv = tmp_path / "venv"
    other_python(venv / "bin/python")
    (venv / "installed").touch()
    (path / f"python{VERSION}").symlink_to(Path(sys.executable).resolve())
    make(venv, path)
    assert not (venv / "installed").exists()
    assert VERSION in subprocess.check_output([venv / "bin/python", "-V"], text=True)
    other_python(venv / "bin/uv")
    assert make(venv, path).returncode == 0 and (venv / "bin/uv").exists()


def test_without_that_python_it_says_how_to_get_it_and_deletes_nothing(tmp_path, path):
    other_python(tmp_path / "venv/bin/python")
    result = make(tmp_path / "venv", path)
    assert result.returncode == 1 and f"Install python{VERSION}, or uv" in result.stderr
    assert (tmp_path / "venv/bin/python").exists()

"""`vllm-ds4 patches`, on scratch copies of vLLM's real files."""

import os
import py_compile
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.bench.commands import Done, cli
from tests.support.launch.commands import COMMAND
from tests.support.patching.scratch import TOUCHED, snapshot, touched_files
from vllm_ds4_overlay.policy.patching.diffs import bundled_diffs
from vllm_ds4_overlay.policy.patching.editing import bring_to
from vllm_ds4_overlay.policy.patching.status import PatchState

OFFSET = "uneven-expert-offset"
NAMES = [OFFSET]


@pytest.fixture
def vllm(tmp_path):
    return touched_files(tmp_path / "site packages" / "vllm")


def patches(folder, *arguments):
    return cli("patches", *arguments, "--vllm", folder)


def states(folder, *arguments):
    report = patches(folder, *arguments or ["list"], "--json").json
    return {patch["name"]: patch["state"] for patch in report["patches"]}


def assert_refused(result, status, text):
    assert result.status == status
    (line,) = result.err.splitlines()
    assert text in line


def test_apply_and_revert_are_repeatable_and_restore_every_byte(vllm):
    (vllm / TOUCHED[0]).chmod(0o444)
    released = snapshot(vllm)
    assert patches(vllm, "check").status == 0
    assert states(vllm) == dict.fromkeys(NAMES, "not applied")
    assert snapshot(vllm) == released

    assert states(vllm, "apply") == dict.fromkeys(NAMES, "applied")
    patched = snapshot(vllm)
    assert {name for name in patched if patched[name] != released.get(name)} == set(TOUCHED)
    assert patched[TOUCHED[0]][0] == released[TOUCHED[0]][0]
    assert patches(vllm, "apply").err == "Nothing to do.\n"
    assert patches(vllm, "check").status == 0
    assert snapshot(vllm) == patched

    for _ in range(2):
        assert patches(vllm, "revert").status == 0
        assert snapshot(vllm) == released


def test_a_patch_may_be_named_by_its_path(vllm):
    assert patches(vllm.parent, "apply", OFFSET, f"patches/{OFFSET}.diff").status == 0
    assert [name for name, state in states(vllm).items() if state == "applied"] == [OFFSET]


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_package_cache_is_not_written_through_its_links(vllm, tmp_path, link):
    environment = shutil.copytree(vllm, tmp_path / "environment", copy_function=link)
    assert (environment / TOUCHED[0]).samefile(vllm / TOUCHED[0])
    cache = snapshot(vllm)
    assert set(states(environment, "apply").values()) == {"applied"}
    assert snapshot(vllm) == cache

    clone = shutil.copytree(environment, tmp_path / "clone", copy_function=link)
    assert set(states(clone, "revert").values()) == {"not applied"}
    assert set(states(environment).values()) == {"applied"}


def test_a_folder_linked_from_elsewhere_is_refused(vllm, tmp_path):
    (vllm / "model_executor").symlink_to((vllm / "model_executor").rename(tmp_path / "cache"))
    before = snapshot(tmp_path)
    assert_refused(patches(vllm, "apply"), 1, "is linked to a folder outside this vLLM")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    "spoil", [lambda path: path.write_bytes(path.read_bytes() + b"# mine\n"), Path.unlink]
)
@pytest.mark.parametrize("action", ["apply", "revert"])
def test_one_file_that_differs_stops_the_whole_patch(vllm, action, spoil):
    if action == "revert":
        bring_to(PatchState.APPLIED, bundled_diffs(), vllm)
    spoil(vllm / TOUCHED[-1])
    before = snapshot(vllm)
    for command in (action, "check"):
        assert_refused(patches(vllm, command), 1, f"{TOUCHED[-1]} is not vLLM 0.36.0's file")
    assert snapshot(vllm) == before


def test_running_out_of_space_changes_nothing(vllm):
    before = snapshot(vllm)
    room = len(before[TOUCHED[0]][1]) // 2
    done = subprocess.run(
        [COMMAND, "patches", "apply", "--vllm", vllm],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
        capture_output=True,
        text=True,
    )
    assert_refused(Done(done.returncode, done.stdout, done.stderr), 1, "Nothing was changed")
    assert snapshot(vllm) == before


@pytest.mark.parametrize("renames", range(1, len(TOUCHED) + 1))
def test_ctrl_c_after_any_rename_changes_nothing(vllm, monkeypatch, renames):
    before, replace, done = snapshot(vllm), Path.replace, []

    def interrupted(source, target):
        done.append(replace(source, target))
        if len(done) == renames:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        bring_to(PatchState.APPLIED, bundled_diffs(), vllm)
    assert snapshot(vllm) == before


@pytest.mark.parametrize(("action", "state"), [("apply", "applied"), ("revert", "not applied")])
def test_a_killed_run_is_reported_and_can_be_finished_either_way(vllm, action, state):
    released = (vllm / TOUCHED[-1]).read_bytes()
    bring_to(PatchState.APPLIED, bundled_diffs(), vllm)
    (vllm / TOUCHED[-1]).write_bytes(released)
    assert_refused(patches(vllm, "check"), 1, f"{OFFSET} is partly applied")
    assert set(states(vllm, action).values()) == {state}


def test_bytecode_of_the_old_source_is_removed(vllm):
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    bytecode = Path(py_compile.compile(vllm / TOUCHED[0], invalidation_mode=unchecked))
    assert patches(vllm, "apply").status == 0
    assert not bytecode.exists()


def test_bad_input_is_refused_in_one_line(vllm, tmp_path):
    before = snapshot(vllm)
    assert_refused(patches(vllm, "apply", OFFSET, "typo"), 2, "no patch 'typo'; choose from")
    assert_refused(patches(tmp_path / "absent", "apply"), 2, "holds no vLLM")
    assert_refused(patches(vllm / TOUCHED[0], "list"), 2, "holds no vLLM")
    assert snapshot(vllm) == before


def test_is_applied_answers_for_the_vllm_that_python_would_import_without_importing_it(vllm):
    def answer():
        code = (
            f"import vllm_ds4_overlay.policy.patching.status as s; print(s.is_applied({OFFSET!r}))"
        )
        env = os.environ | {"PYTHONPATH": str(vllm.parent)}
        return subprocess.check_output([sys.executable, "-c", code], env=env, text=True).strip()

    (vllm / "__init__.py").write_text("raise SystemExit('imported')")
    released = (vllm / TOUCHED[-1]).read_bytes()
    assert answer() == "False"
    bring_to(PatchState.APPLIED, bundled_diffs([OFFSET]), vllm)
    assert answer() == "True"
    (vllm / TOUCHED[-1]).write_bytes(released)
    assert answer() == "False"

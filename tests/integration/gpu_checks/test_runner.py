"""The command behind scripts/gpu-checks, with steps that are real processes and need no GPU."""

import json
import os
import pickle
import subprocess
import sys
import time

import psutil
import pytest

from tests.gpu_checks import runner
from tests.gpu_checks.__main__ import main
from tests.gpu_checks.runner import ROOT, WHOLE_MACHINE, Results, Room, Step
from vllm_ds4_overlay.base.errors import BadInputError

FOR_EVER = "echo $$ >{0}.new; mv {0}.new {0}; echo waiting; exec sleep 1000"


def shell(name, script, *needs, **options):
    return Step(name, ("sh", "-c", script), *needs, **options)


def call(folder, steps, *options, gpu="H100"):
    found = {"gpus": [gpu], "free_bytes": 1 << 36, "tests": {}}
    return main([str(folder), *options], lambda: found, lambda *_: steps)


def saved(folder):
    steps = json.loads((folder / "results.json").read_text())["steps"]
    return {name: f"{v}: {details.rpartition('; ')[2]}" for name, (v, details) in steps.items()}


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid_file):
    try:
        return psutil.Process(int(pid_file.read_text())).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_steps_run_side_by_side_within_every_limit_and_a_timing_runs_alone(tmp_path):
    machine, events = Room(4, 10, 10), tmp_path / "events"
    needs = {"a": Room(2, 6, 1), "gpu": Room(1, 6, 1), "timing": WHOLE_MACHINE, "b": Room(1, 1, 6)}
    needs |= {"host": Room(1, 1, 6), "cores": Room(3, 1, 1), "huge": Room(9, 1, 1)}
    partners = {"a": "b", "b": "a"}  # Each ends only after the other has started.
    script = (
        "echo +{0} >>{2}; until grep -qx +{1} {2}; do sleep .01; done; sleep .1; echo -{0} >>{2}"
    )
    steps = [
        shell(name, script.format(name, partners.get(name, name), events), room)
        for name, room in needs.items()
    ]
    results = Results(tmp_path, "", list(needs), list(needs))
    runner.run(steps, machine, 120, results)
    assert results.named("passed") == list(needs)
    running = set()
    for event in events.read_text().split():
        running ^= {event[1:]}
        for has, *used in zip(machine, *map(needs.get, running), strict=True):
            assert len(running) == 1 or sum(used) <= has, running


def test_the_status_is_0_only_if_all_that_was_chosen_ran_and_passed(tmp_path):
    steps = [shell("fine", "true"), shell("bad", "echo why; exit 3"), Step("tool", ["no-such"])]
    assert call(tmp_path / "1", steps, "--without", "tool") == 1
    assert saved(tmp_path / "1")["bad"] == "FAILED: exit status 3: why"
    assert call(tmp_path / "1", steps, "--only", "fine") == 1  # A failure is never forgotten.
    assert call(tmp_path / "2", steps, "--without", "b*") == 1
    assert saved(tmp_path / "2")["tool"] == "not run: no-such is not on PATH"
    assert call(tmp_path / "2", steps, "--without", "b*", "--without", "tool") == 0
    assert (tmp_path / "2/summary.txt").read_text().endswith("\n1 passed, 2 left out\n")


def test_at_the_deadline_a_step_is_not_run_and_at_its_own_limit_it_failed(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "GRACE_S", 0.2)
    deaf = f"trap '' INT; sh -c '{FOR_EVER.format(tmp_path / 'pid')}' & wait"
    steps = [shell("hung", "exec sleep 1000", limit_s=0), shell("long", deaf)]
    steps.append(shell("last", "true", WHOLE_MACHINE))
    names = [step.name for step in steps]
    runner.run(steps, Room(2), 2, Results(tmp_path, "", names, names))
    late = "not run: out of time"
    assert saved(tmp_path) == {"hung": "FAILED: no end within 0 s", "long": late, "last": late}
    assert has_ended(tmp_path / "pid")


def test_results_survive_a_kill_and_a_second_call_does_only_what_is_left(tmp_path):
    pid, count, out = tmp_path / "pid", tmp_path / "count", tmp_path / "out"
    slow = f"test -e {pid} || {{ {FOR_EVER.format(pid)}; }}"
    scripts = {"first": f"echo >>{count}", "slow": slow, "last": "true"}
    steps = [shell(name, script, WHOLE_MACHINE) for name, script in scripts.items()]
    code = "import pickle, sys; from tests.integration.gpu_checks.test_runner import call;"
    code += "call(*pickle.loads(bytes.fromhex(sys.argv[1])))"
    process = psutil.Popen([sys.executable, "-c", code, pickle.dumps((out, steps)).hex()], cwd=ROOT)
    try:
        wait_for(lambda: pid.exists() and "slow | waiting\n" in (out / "log.txt").read_text())
    finally:
        process.kill()
        process.wait()
    first, *rest = saved(out).values()
    assert first.startswith("passed") and rest == ["not run: cut short", "not run: not started"]
    wait_for(lambda: has_ended(pid))

    assert call(out, steps) == 0 and count.read_text() == "\n"
    with pytest.raises(BadInputError, match="on H100; name a new folder"):
        call(out, steps, gpu="A100")


def test_a_pattern_that_names_no_step_is_refused(tmp_path):
    with pytest.raises(BadInputError, match="no step is named like 'soke'"):
        call(tmp_path, [shell("soak", "true")], "--without", "soke")


def test_without_a_gpu_the_script_says_so_and_writes_nothing(tmp_path):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHON": sys.executable}
    command = [ROOT / "scripts/gpu-checks", "out"]
    ran = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (2, "error: torch finds no GPU here\n")
    assert not any(tmp_path.iterdir())

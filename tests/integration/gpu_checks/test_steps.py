"""The steps of scripts/gpu-checks, and how each tells a pass from something that did not run."""

import json
import subprocess
import sys

import pytest

from tests.gpu_checks.runner import ROOT, WHOLE_MACHINE
from tests.gpu_checks.steps import all_steps
from tests.support.transport.targets import SIZES
from vllm_ds4_overlay.transport.tools.command import _parser
from vllm_ds4_overlay.transport.tools.report import as_text


def steps_of(folder, tests=None, gpus=1):
    return {step.name: step for step in all_steps(gpus, tests or {}, folder)}


def test_every_gpu_test_is_a_step_of_its_own(tmp_path):
    code = "import json; from tests.gpu_checks.survey import *; print(json.dumps(gpu_tests()))"
    tests = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT))
    assert {"serve", "reference"} <= {test.split("/")[2] for test in tests}
    assert set(tests) < {step.command[-1] for step in steps_of(tmp_path, tests).values()}


@pytest.mark.parametrize("gpus", [1, 4])
def test_the_transport_takes_every_command_and_each_timing_runs_alone(tmp_path, gpus):
    module, commands = "vllm_ds4_overlay.transport", set()
    for step in all_steps(gpus, {}, tmp_path):
        if module in step.command:
            arguments = _parser("").parse_args(step.command[step.command.index(module) + 1 :])
            assert (step.needs == WHOLE_MACHINE) == (arguments.command == "bench")
            commands.add(arguments.command)
    assert commands == {"soak", "bench"}


@pytest.mark.parametrize(
    ("body", "verdict", "words"),
    [
        ("print('\\nPASS: close')", "passed", "close"),
        ("pytest.skip('no such chip')", "not run", "no such chip"),
        ("assert 1 > 2", "FAILED", "assert 1 > 2"),
    ],
)
def test_a_skipped_test_did_not_run(tmp_path, body, verdict, words):
    (tmp_path / "test_it.py").write_text(f"import pytest\n@pytest.mark.gpu\ndef test(): {body}")
    step = steps_of(tmp_path, {"test_it.py::test": {"ranks": 1}})["test"]
    ran = subprocess.run(step.command, cwd=tmp_path, capture_output=True, text=True)
    found, details = step.judge(ran.returncode, ran.stdout)
    assert found == verdict and details.endswith(words)


def test_a_sanitizer_that_refuses_the_device_did_not_run(tmp_path):
    judge = steps_of(tmp_path)["sanitizer-memcheck"].judge
    assert judge(1, "= Error: Device not supported.\n999") == ("not run", "Device not supported.")
    assert judge(1, "= Invalid __global__ write\n= ERROR SUMMARY: 1 error")[0] == "FAILED"


def test_a_soak_that_skipped_a_placement_did_not_run_whole(tmp_path):
    placements = {"push": {"verdict": "skipped", "reason": "no P2P"}}
    text = as_text({"ranks": 3, "arrangement": "", "hardware": [], "placements": placements})
    judge = steps_of(tmp_path)["soak-processes"].judge
    assert judge(0, text) == ("not run", "push  skipped: no P2P")


@pytest.mark.parametrize(("nccl", "verdict"), [({}, "not run"), ({"NCCL": 1}, "passed")])
def test_a_target_without_its_baseline_did_not_run_and_a_missed_one_did(tmp_path, nccl, verdict):
    rows = [{"bytes": size, "microseconds": {"push one-shot": 3, **nccl}} for size in SIZES]
    notes = [] if nccl else ["no NCCL: no CuPy"]
    runs = [{"ranks": ranks, "sizes": rows, "notes": notes} for ranks in (3, 5, 7)]
    for name in ("bench-large-nccl", "targets-nccl"):
        (tmp_path / f"{name}.json").write_text(json.dumps({"runs": runs}))
        found, details = steps_of(tmp_path)[name].judge(0, "")
        assert found == verdict
    assert details.count("missed" if nccl else "no CuPy") == 3

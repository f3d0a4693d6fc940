import math
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from vllm_ds4_overlay.lab.demo.one_gpu import Verdict

COMMAND = str(Path(sys.executable).with_name("vllm-ds4"))


@pytest.fixture
def scratch(tmp_path_factory):
    """A TMPDIR that is short enough for vLLM's socket paths."""
    return tmp_path_factory.mktemp("t")


def leftovers(scratch):
    return [path.name for path in scratch.iterdir() if not path.name.startswith("torchinductor")]


@pytest.mark.serve
def test_the_demo_shows_the_plan_the_route_and_a_verdict(scratch):
    result = subprocess.run(
        [COMMAND, "demo", "--draft", "mtp"],
        env=os.environ | {"TMPDIR": str(scratch)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    for expected in ("weights are random", "simulated", "heads 64 -> 72", "-shot", "the draft"):
        assert expected in result.stdout
    assert re.search(r"Our kernel carried [1-9]\d+ all-reduces", result.stdout)
    assert result.stdout.splitlines()[-1].startswith("PASS")
    assert leftovers(scratch) == []


@pytest.mark.serve
def test_a_host_that_cannot_build_our_kernel_serves_says_why_and_fails_the_demo(scratch):
    env = os.environ | {"XDG_CACHE_HOME": str(scratch), "CXX": "no-such-compiler"}
    result = subprocess.run([COMMAND, "demo", "--tp", "2"], env=env, capture_output=True, text=True)
    assert result.returncode == 1 and "PASS" not in result.stdout
    assert re.search(
        r"our kernel carried 0 .*gloo for every size \(no C\+\+ compiler", result.stderr
    )


@pytest.mark.serve
def test_ctrl_c_in_mid_start_leaves_nothing_behind(scratch):
    demo = psutil.Popen(
        [COMMAND, "demo"],
        env=os.environ | {"TMPDIR": str(scratch)},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not any("Worker" in child.name() for child in demo.children(recursive=True)):
        assert demo.poll() is None
        time.sleep(0.1)
    tree = demo.children(recursive=True)
    shared = {m.path for p in tree for m in p.memory_maps() if m.path.startswith("/dev/shm/")}
    demo.send_signal(signal.SIGINT)
    assert "Traceback" not in demo.communicate()[1]
    assert demo.returncode == 130
    alive = psutil.wait_procs(tree, timeout=5)[1]
    assert [p for p in alive if p.status() != psutil.STATUS_ZOMBIE] == []
    assert shared
    assert [path for path in shared if Path(path).exists()] == []
    assert leftovers(scratch) == []


def test_tiny_never_overwrites(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    result = subprocess.run([COMMAND, "tiny", tmp_path], capture_output=True, text=True)
    assert result.returncode == 2
    assert (
        result.stderr == f"vllm-ds4: {tmp_path} exists and is not an empty folder; name a new one\n"
    )
    assert (tmp_path / "config.json").read_text() == "mine"


@pytest.mark.parametrize(
    ("flags", "reason"),
    [([], "needs an NVIDIA GPU"), (["--chip", "sm90"], "--chip names a simulated chip")],
)
def test_the_real_demo_refuses_in_one_line(flags, reason):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [COMMAND, "demo", "--real", *flags], env=env, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (2, "")
    assert reason in result.stderr and len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    ("error", "stock_error", "start"),
    [
        (0.080, 0.077, "PASS: TP 3 is as close"),
        (0.120, 0.077, "FAIL: TP 3 is further"),
        (math.inf, 0.077, "FAIL: TP 3 is further"),
        (0.176, 0.15, "FAIL: stock vLLM itself"),  # the planted fault, hidden in more noise
        (2.5, 2.5, "FAIL: stock vLLM itself"),
        (math.inf, math.inf, "FAIL: stock vLLM itself"),
    ],
)
def test_real_kernels_are_judged_against_a_stock_vllm_that_is_right(error, stock_error, start):
    verdict = Verdict(error, stock_error)
    assert verdict.describe(3).startswith(start)
    assert verdict.passed == start.startswith("PASS")

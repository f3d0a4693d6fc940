import os
import re
import signal
import subprocess
import time

import psutil
import pytest

from tests.support.launch.commands import COMMAND, call


def leftovers(scratch):
    return [path.name for path in scratch.iterdir() if not path.name.startswith("torchinductor")]


@pytest.mark.serve
def test_the_demo_shows_the_plan_the_route_and_a_verdict(scratch):
    """Its workers are spawned, as on GPUs. Every other simulated server forks them."""
    result = subprocess.run(
        [COMMAND, "demo", "--draft", "mtp"],
        env=os.environ | {"TMPDIR": str(scratch), "VLLM_WORKER_MULTIPROC_METHOD": "spawn"},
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


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_demo_that_is_ended_leaves_no_server_and_no_checkpoint(scratch, ending, status):
    """The rehearsal's tests interrupt the same `LocalServer` later, once it has workers."""
    demo = psutil.Popen(
        [COMMAND, "demo"],
        env=os.environ | {"TMPDIR": str(scratch)},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not any("serve" in child.cmdline() for child in demo.children()):
        assert demo.poll() is None
        time.sleep(0.1)
    tree = demo.children(recursive=True)
    assert list(scratch.glob("*/config.json"))
    demo.send_signal(ending)
    assert "Traceback" not in demo.communicate()[1]  # which also waits for the watchmen
    assert demo.returncode == status
    assert [p for p in psutil.wait_procs(tree, 5)[1] if p.status() != psutil.STATUS_ZOMBIE] == []
    assert leftovers(scratch) == []


def test_tiny_never_overwrites(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    result = call("tiny", tmp_path)
    assert result.status == 2
    assert result.err == f"vllm-ds4: {tmp_path} exists and is not an empty folder; name a new one\n"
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

"""What is measured of, and done to, real processes."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.supervisor.harness import until
from vllm_ds4_overlay.supervisor import tree
from vllm_ds4_overlay.supervisor.activity import ActivityMonitor
from vllm_ds4_overlay.supervisor.disk import store
from vllm_ds4_overlay.supervisor.messages import ProcessState


@pytest.fixture
def spinner():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        yield psutil.Process(process.pid)
        process.kill()


@pytest.mark.parametrize("is_rank", [True, False])
def test_a_spinning_rank_is_no_work_of_the_api(spinner, is_rank):
    activity, processes = ActivityMonitor(), [ProcessState(0, pid=spinner.pid)] if is_rank else []
    until(lambda: activity.sample([spinner], processes) or activity.load)
    assert activity.api_load == (0 if is_rank else 1)


def test_a_sweep_spares_a_reused_pid(spinner, tmp_path, monkeypatch):
    def kill_leftovers(started):
        record = {"processes": [[spinner.pid, started]], "segments": []}
        store(tree._record_path("key"), json.dumps(record).encode())
        tree.kill_leftovers("key")

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    kill_leftovers(tree.started(spinner.pid) - 1)
    assert tree.is_alive(spinner)
    kill_leftovers(tree.started(spinner.pid))
    until(lambda: not tree.is_alive(spinner))


@pytest.mark.parametrize("seconds", [2, -3600])
def test_a_process_stays_itself_when_the_clock_is_set(spinner, tmp_path, monkeypatch, seconds):
    """The kernel shows a step of the clock as a new boot time."""
    before = tree.started(spinner.pid)
    stat = Path("/proc/stat").read_text()
    stepped = re.sub(r"(?<=btime )\d+", lambda booted: str(int(booted[0]) + seconds), stat)
    (tmp_path / "stat").write_text(stepped)
    for pid in (str(spinner.pid), str(os.getpid())):
        (tmp_path / pid).symlink_to(f"/proc/{pid}")
    monkeypatch.setattr(psutil, "PROCFS_PATH", str(tmp_path))
    monkeypatch.delattr(psutil, "boot_time")  # up to psutil 7.0, a call changes all identities
    assert tree.started(spinner.pid) == before is not None
    assert tree.is_alive(spinner) and spinner in psutil.Process().children()

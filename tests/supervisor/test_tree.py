"""What is measured of, and done to, real processes."""

import json
import subprocess
import sys

import psutil
import pytest

from tests.supervisor.harness import until
from vllm_ds4_overlay.supervisor import tree
from vllm_ds4_overlay.supervisor.messages import Member
from vllm_ds4_overlay.supervisor.meter import Meter
from vllm_ds4_overlay.supervisor.places import replace_file


@pytest.fixture
def spinner():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        yield psutil.Process(process.pid)
        process.kill()


@pytest.mark.parametrize("is_rank", [True, False])
def test_a_spinning_rank_is_no_work_of_the_api(spinner, is_rank):
    meter, members = Meter(), [Member(0, pid=spinner.pid)] if is_rank else []
    until(lambda: meter.sample([spinner], members) or meter.load)
    assert meter.api_load == (0 if is_rank else 1)


def test_a_sweep_spares_a_reused_pid_and_survives_a_change_of_the_clock(
    spinner, tmp_path, monkeypatch
):
    def sweep(started):
        record = {"processes": [[spinner.pid, started]], "segments": []}
        replace_file(tree._record_path("key"), json.dumps(record))
        tree.sweep("key")

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    started, booted = tree.started(spinner.pid), psutil.boot_time()
    sweep(started - 1)
    assert tree.is_alive(spinner)
    monkeypatch.setattr(psutil._pslinux, "boot_time", lambda: booted + 3600)
    sweep(started)
    until(lambda: not tree.is_alive(spinner))

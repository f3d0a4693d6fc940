"""What `rehearse`, `demo` and `doctor` start ends with them, however they end."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

# Like ninja's compilers, one child has a process group of its own. None heeds SIGTERM.
TREE = """
import os, signal, subprocess, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
children = [subprocess.Popen(["sleep", "600"], process_group=group) for group in (None, 0)]
open(os.environ["STARTED"], "w").close()
time.sleep(600)
"""
OWNERS = {
    "server": """
from vllm_ds4_overlay.lab.local_server import LocalServer
with LocalServer.start([sys.executable, "-c", TREE], os.environ, 1) as server:
    server.process.wait()
""",
    "probe": """
from vllm_ds4_overlay.base.child import run_python
run_python(["-c", TREE], os.environ, 600)
""",
}


@pytest.mark.parametrize("owner", OWNERS)
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT], ids=["kill -9", "Ctrl-C"])
def test_no_process_or_file_outlives_its_owner(tmp_path, owner, stop):
    (scratch := tmp_path / "scratch").mkdir()
    started = tmp_path / "started"
    command = psutil.Popen(
        [sys.executable, "-c", f"import os, sys\nTREE = {TREE!r}\n{OWNERS[owner]}"],
        env=os.environ | {"TMPDIR": str(scratch), "STARTED": str(started)},
        stderr=subprocess.DEVNULL,
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not started.exists():
        assert command.poll() is None
        time.sleep(0.02)
    tree = command.children(recursive=True)
    assert [one.name() for one in tree].count("sleep") == 2 and any(scratch.iterdir())
    os.killpg(command.pid, stop)
    command.wait()
    left = [p for p in psutil.wait_procs(tree, 30)[1] if p.status() != psutil.STATUS_ZOMBIE]
    for process in left:
        process.kill()
    assert left == [] and list(scratch.iterdir()) == []

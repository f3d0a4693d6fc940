"""Simulated servers, each forked from one process that has imported vLLM's command once.

That import is half of what a server's start costs. All that follows it is as usual: a server loads
the plugins, parses its own arguments and starts its own workers. The demo's tests start afresh.
"""

import gc
import os
import socket
import sys
import tempfile
from contextlib import contextmanager, suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path

import httpx
import psutil

from tests.support import ROOT
from vllm_ds4_overlay.base.session import stop_session
from vllm_ds4_overlay.lab.demo.server import Server
from vllm_ds4_overlay.lab.local_server import LOOPBACK, VLLM

_COMMANDS = ("benchmark.main", "launch", "run_batch", "serve")  # which `vllm` always imports
# Huge pages, and no trimming, since the stand-ins' large temporaries cost many page faults.
_MALLOC = "glibc.malloc.hugetlb=1:glibc.malloc.trim_threshold=268435456"


class Preloaded:
    """Its process ends with pytest's, and ends any server that is left."""

    def __init__(self):
        self._env = os.environ | LOOPBACK | {"DS4_SIM": "sm120", "GLIBC_TUNABLES": _MALLOC}
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = psutil.Popen(
                [sys.executable, "-m", __name__],
                stdin=theirs,
                cwd=ROOT,
                env=self._env,
                start_new_session=True,  # It must outlive a Ctrl-C, to end the servers.
            )
        self._connection = Connection(ours.detach())

    @contextmanager
    def start(self, command, env, port):
        """Takes the place of `Server.start`."""
        # Not the whole of `env`, which would undo what vLLM has set while it was imported.
        changed = {name: value for name, value in env.items() if self._env.get(name) != value}
        url = f"http://127.0.0.1:{port}"
        with (
            tempfile.TemporaryDirectory(prefix="ds4-") as folder,
            httpx.Client(base_url=url, timeout=600, trust_env=False) as client,
        ):
            (log := Path(folder, "serve.log")).touch()
            self._connection.send((command[len(VLLM) :], changed | {"TMPDIR": folder}, log))
            process = _Forked(self._connection.recv())
            try:
                yield Server(process, client, log)
            finally:
                stop_session(process)


class _Forked(psutil.Process):
    """A server, as far as `Server` and `stop_session` need a `Popen`. Nothing reaps it."""

    def poll(self):
        return 1 if self.status() == psutil.STATUS_ZOMBIE else None

    def wait(self, _timeout):
        pass


def _import_vllm():
    assert import_module("vllm.platforms").current_platform.is_out_of_tree()
    os.environ["DS4_SIM"] = "none yet"  # An import that asked for the chip would fail.
    for name in _COMMANDS:
        import_module(f"vllm.entrypoints.cli.{name}")
    os.environ["DS4_SIM"] = "sm120"
    assert not import_module("vllm.plugins").plugins_loaded
    gc.freeze()


def _fork_servers():
    """It returns only in a new server's process, with that server's arguments."""
    servers = []
    with Connection(os.dup(0)) as connection, suppress(EOFError, ConnectionError):
        while True:
            arguments, env, log = connection.recv()
            if not (pid := os.fork()):
                os.setsid()
                with log.open("ab") as output, Path(os.devnull).open() as nothing:
                    for number, file in enumerate((nothing, output, output)):
                        os.dup2(file.fileno(), number)
                os.environ.update(env)
                tempfile.tempdir = None
                return arguments
            servers.append(_Forked(pid))
            connection.send(pid)
    for server in servers:
        stop_session(server)
    os._exit(0)


if __name__ == "__main__":
    gc.disable()
    _import_vllm()
    gc.enable()
    sys.argv = ["vllm", *_fork_servers()]
    import_module(VLLM[-1]).main()

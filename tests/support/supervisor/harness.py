"""Runs `vllm-ds4 supervise` as a user does, on loopback, with its files in one folder."""

import contextlib
import json
import os
import shlex
import site
import socket
import subprocess
import sys
import tempfile
import threading
import time
import venv
from pathlib import Path
from unittest import mock

import httpx
import psutil

from tests.support.bench.commands import CLI, cli
from vllm_ds4_overlay.supervisor import sockets
from vllm_ds4_overlay.supervisor import stderr as supervisors_stderr
from vllm_ds4_overlay.supervisor.tree import is_alive

STAND_IN = str(Path(__file__).with_name("stand_in.py"))
PATIENCE_S = 180
_given = set()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    if port in _given:  # the kernel may offer a port again while nothing has bound it
        return free_port()
    _given.add(port)
    return port


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def until(condition, context=lambda: ""):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, context()
        time.sleep(0.1)
    return result


def living(processes):
    return [process for process in processes if is_alive(process)]


def in_process(*words, env):
    """Runs a command that supervises nothing, without the half second that a new Python takes."""
    with (
        tempfile.TemporaryFile("w+") as errors,
        mock.patch.object(supervisors_stderr, "_STDERR", errors.fileno()),
        mock.patch.dict(os.environ, env, clear=True),
    ):
        done = cli("", *words)
        errors.seek(0)
        return subprocess.CompletedProcess(words, done.status, done.out, done.err + errors.read())


class Supervised:
    def __init__(self, folder):
        self.folder, self.port = Path(folder), free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.env = {**os.environ, "XDG_STATE_HOME": str(folder)}
        self.program, self.process = [CLI], None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process and self.process.poll() is None:
            self.stop()

    def start(self, *arguments, stderr=None, **env):
        with (self.folder / "output").open("wb") as output:
            self.process = subprocess.Popen(
                [*self.program, "supervise", *map(str, arguments)],
                env=self.env | env,
                stdout=output,
                stderr=stderr or output,
            )
        return self

    def stand_in(self, *flags):
        return ["--url", self.url, "--", sys.executable, STAND_IN, self.port, self.folder, *flags]

    def install_stand_in(self, name="a user's $venv"):
        """Makes a Python that has our packages, and the stand-in as its `vllm`."""
        venv.create(folder := self.folder / name, symlinks=True)
        [packages] = folder.glob("lib/*/site-packages")
        (packages / "ours.pth").write_text(
            f"import site; site.addsitedir({site.getsitepackages()[0]!r})"
        )
        stand_in = shlex.join([sys.executable, STAND_IN, str(self.port), str(self.folder)])
        (folder / "bin/vllm").write_text(f'#!/bin/sh\nexec {stand_in} "$@"\n')
        (folder / "bin/vllm").chmod(0o755)
        return folder / "bin/python", packages

    def use_stand_in_as_vllm(self):
        python, _ = self.install_stand_in()
        self.program = [python, "-c", "from vllm_ds4_overlay.cli.main import main; main()"]
        self.env["PATH"] = f"{python.parent}:{self.env['PATH']}"

    def cli(self, *arguments):
        if arguments[0] in ("status", "restart", "stop"):
            return in_process(*arguments, env=self.env)
        return self.run(*arguments)

    def run(self, *arguments):
        command = [CLI, *map(str, arguments)]
        return subprocess.run(
            command, env=self.env, capture_output=True, text=True, timeout=PATIENCE_S
        )

    def output(self):
        return (self.folder / "output").read_text()

    def told(self):
        """The status as the running supervisor tells it, which needs no file."""
        return next(iter(sockets.ask(folder=self.folder / "vllm-ds4")), None)

    def status(self):
        if told := self.told():
            return told
        with contextlib.suppress(OSError):
            return json.loads((self.folder / f"vllm-ds4/localhost-{self.port}.json").read_text())
        return {"state": None, "restarts": 0, "ranks": [], "detail": "", "last_failure": None}

    def wait(self, condition):
        """Returns the first status that meets the condition."""

        def check():
            ended = self.process.poll() is not None
            if condition(status := self.status()):
                return status
            assert not ended, self.output()[-5000:]

        return until(check, lambda: self.output()[-5000:])

    def ready(self, restarts=0, ranks=0):
        status = self.wait(
            lambda s: (
                s["state"] == "ready" and s["restarts"] >= restarts and len(s["ranks"]) == ranks
            )
        )
        assert status["restarts"] == restarts, self.output()[-5000:]
        return status

    def do(self, what):
        httpx.get(f"{self.url}/do/{what}", trust_env=False, timeout=PATIENCE_S)

    def events(self):
        lines = (self.folder / "events").read_text().splitlines()
        return [line.rpartition(" ")[0] for line in lines]

    def tree(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def exit_status(self):
        return self.process.wait(PATIENCE_S)

    def stop(self):
        self.process.terminate()
        return self.exit_status()


def complete(service, length, tokens=1):
    request = {
        "prompt": [5 + n % 90 for n in range(length, 2 * length)],
        "max_tokens": tokens,
        "ignore_eos": True,
    }
    url = f"{service.url}/v1/completions"
    reply = httpx.post(url, json=request, timeout=10 * PATIENCE_S, trust_env=False)
    return reply.raise_for_status().json()["usage"]["completion_tokens"]


def in_flight(service):
    def send():
        with contextlib.suppress(httpx.HTTPError):
            complete(service, 4, tokens=1000)

    threading.Thread(target=send, daemon=True).start()
    service.wait(lambda status: any(rank["state"] == "working" for rank in status["ranks"]))

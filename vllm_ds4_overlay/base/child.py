"""A Python program that answers from a process of its own, since a bad driver or disk hangs it."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any

from vllm_ds4_overlay.base import libc
from vllm_ds4_overlay.base.session import Scratch, stop_session

_MARK = "ds4-result "  # libraries print to stdout too
# Where libraries write. Nothing may stay behind, least of all timings that a server would reuse.
_PLACES = ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "FLASHINFER_WORKSPACE_BASE")


@dataclass(frozen=True)
class Outcome:
    results: list[Any]  # all that it reported, even if it then hung
    fault: str = ""


def report(result: Any) -> None:
    """Sends a result from the child to its parent."""
    print(f"\n{_MARK}{json.dumps(result)}", flush=True)


class Child:
    """Starts Python with these arguments and with `request` on stdin, and does not wait."""

    def __init__(
        self,
        arguments: Sequence[str],
        env: Mapping[str, str],
        request: str = "",
        start: Callable[..., subprocess.Popen[bytes]] = subprocess.Popen,
    ) -> None:
        command, self._log = [sys.executable, "-P", *arguments], _memory_file()
        with _memory_file() as stdin:
            os.pwrite(stdin.fileno(), request.encode(), 0)
            self.process = start(command, env=env, stdin=stdin, stdout=self._log, stderr=self._log)

    def outcome(self) -> Outcome:
        """What it said. Ask once, after it has ended."""
        with self._log as log:
            log.seek(0)
            lines = list(filter(str.strip, log.read().decode(errors="replace").splitlines()))
        results = [json.loads(line.removeprefix(_MARK)) for line in lines if line.startswith(_MARK)]
        status = self.process.returncode
        said = [line for line in lines if not line.startswith(_MARK)] or [f"exit status {status}"]
        last = next((line for line in reversed(said) if "Error: " in line), said[-1])
        return Outcome(results, last.strip()[:300] if status else "")


def _memory_file() -> IO[bytes]:
    """Unlike a pipe it never fills up, and no secret in it touches a disk."""
    return os.fdopen(libc.memory_file("vllm-ds4-child"), "w+b")


def run_python(arguments: Sequence[str], env: Mapping[str, str], seconds: float) -> Outcome:
    """Waits so long for a child, which leaves no process or file behind."""
    with Scratch.open() as scratch:
        env = {**env, **dict.fromkeys(_PLACES, str(scratch.folder)), "CUDA_CACHE_DISABLE": "1"}
        child, hang = Child(arguments, env, start=scratch.start), ""
        try:
            child.process.wait(seconds)
        except subprocess.TimeoutExpired:
            hang = f"no answer within {seconds:g} s"
        finally:
            stop_session(child.process)
    found = child.outcome()
    return Outcome(found.results, hang or found.fault)

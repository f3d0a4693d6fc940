"""Runs a probe in a process of its own, since a broken link or driver hangs whoever touches it."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vllm_ds4_overlay.base.session import Scratch

MARK = "ds4-result "  # libraries print to stdout too
# Where libraries write. Nothing may stay behind, least of all timings that a server would reuse.
_PLACES = ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "FLASHINFER_WORKSPACE_BASE")


@dataclass(frozen=True)
class Outcome:
    results: list[Any]  # all that it reported, even if it then hung
    fault: str = ""


def report(result: Any) -> None:
    """Sends a result from the child to the doctor."""
    print(f"\n{MARK}{json.dumps(result)}", flush=True)


def run_python(arguments: Sequence[str], env: Mapping[str, str], seconds: float) -> Outcome:
    with Scratch.open() as scratch, tempfile.TemporaryFile() as log:
        env = {**env, **dict.fromkeys(_PLACES, str(scratch.folder)), "CUDA_CACHE_DISABLE": "1"}
        with scratch.run([sys.executable, "-P", *arguments], env, log) as process:
            try:
                status = process.wait(seconds)
            except subprocess.TimeoutExpired:
                status = None
        log.seek(0)
        lines = [line for line in log.read().decode(errors="replace").splitlines() if line.strip()]
    results = [json.loads(line.removeprefix(MARK)) for line in lines if line.startswith(MARK)]
    if status is None:
        return Outcome(results, f"no answer within {seconds:g} s")
    said = [line for line in lines if not line.startswith(MARK)] or [f"exit status {status}"]
    last = next((line for line in reversed(said) if "Error: " in line), said[-1])
    return Outcome(results, last.strip()[:300] if status else "")

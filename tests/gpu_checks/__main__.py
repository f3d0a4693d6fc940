"""Every check that needs a GPU: the all-reduce's checks and timings, the real demo and the tests.

FOLDER gets summary.txt, results.json, log.txt and the benchmarks, each as it comes. A second call
with the same FOLDER does only what has not run. The exit status is 1 if a step failed or did not
run, unless you left it out.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

import psutil

from tests.gpu_checks.runner import FAILED, GRACE_S, NOT_RUN, ROOT, Results, Room, run
from tests.gpu_checks.steps import SHARED, SPEED, all_steps
from vllm_ds4_overlay.base.cache import digest
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.session import Scratch
from vllm_ds4_overlay.base.units import GIB
from vllm_ds4_overlay.transport.abi import MAX_WORLD


def _arguments(argv):
    parser = argparse.ArgumentParser(prog="scripts/gpu-checks", description=__doc__)
    add, pattern = parser.add_argument, {"action": "append", "default": [], "metavar": "PATTERN"}
    add("folder", type=Path, metavar="FOLDER")
    add("--only", **pattern, help="run only steps with such names, as in 'soak-*'")
    add("--without", **pattern, help="leave out steps with such names, as in 'sanitizer-*'")
    add("--speed", action="store_true", help="run only one soak and the speed targets")
    add("--seconds", type=int, default=580, help="end within this time (default: 580)")
    add("--list", action="store_true", help="print the names of the steps, and run none")
    return parser.parse_args(argv)


def _survey():
    command = [sys.executable, "-m", "tests.gpu_checks.survey"]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if ran.returncode:
        cause = ran.stderr.strip().rpartition("\n")[2]
        raise BadInputError(
            f"{sys.executable} cannot reach a GPU ({cause}); name another in PYTHON"
        )
    found = json.loads(ran.stdout.splitlines()[-1])
    if not found["gpus"]:
        raise BadInputError("torch finds no GPU here")
    return found


def _chosen(names, only, without):
    for pattern in (*only, *without):
        if not any(fnmatch(name, pattern) for name in names):
            raise BadInputError(f"no step is named like {pattern!r}; --list shows the names")
    chosen = [
        name
        for name in names
        if any(fnmatch(name, pattern) for pattern in only or ["*"])
        and not any(fnmatch(name, pattern) for pattern in without)
    ]
    if not chosen:
        raise BadInputError("every step is left out; drop a --without")
    return chosen


def _source_digest():
    """Results hold for the code that gave them."""
    folders = (ROOT / name for name in ("vllm_ds4_overlay", "csrc", "tests"))
    files = (path for folder in folders for path in folder.rglob("*.*"))
    kinds = (".py", ".h", ".cu", ".cpp")
    return digest(sorted(path.read_bytes() for path in files if path.suffix in kinds))


def main(argv, survey=_survey, steps_for=all_steps):
    started, arguments = time.monotonic(), _arguments(argv)
    found, folder = survey(), arguments.folder.absolute()
    steps = steps_for(min(MAX_WORLD, len(found["gpus"])), found["tests"], folder)
    names = [step.name for step in steps]
    chosen = _chosen(names, [*arguments.only, *SPEED * arguments.speed], arguments.without)
    if arguments.list:
        print(*chosen, sep="\n")
        return 0
    subject = f"source {_source_digest()} on {', '.join(found['gpus'])}"
    try:
        results = Results(folder, subject, names, chosen)
    except OSError as error:
        raise BadInputError(f"cannot keep results in {folder}: {error.strerror}") from None
    cores, free = len(os.sched_getaffinity(0)), psutil.virtual_memory().available
    machine = Room(cores, found["free_bytes"] / GIB, free / GIB)
    with Scratch.open() as shared:
        steps = [replace(step, env={**step.env, SHARED: str(shared.folder)}) for step in steps]
        run(steps, machine, arguments.seconds - GRACE_S - (time.monotonic() - started), results)
    print(f"\n{results.summary()}")
    if results.named(NOT_RUN):
        print("Run this again for what is left, or leave that out with --without PATTERN.")
    return 1 if results.named(FAILED) or results.named(NOT_RUN) else 0


if __name__ == "__main__":
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    try:
        sys.exit(main(sys.argv[1:]))
    except BadInputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)

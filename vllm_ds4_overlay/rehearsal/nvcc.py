"""Stands in front of nvcc, so that ranks which ask for the same cubin compile it once.

It runs as `python nvcc.py NVCC ARGUMENT...`, with the standard library alone.
"""

import fcntl
import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path


def main(command: list[str]) -> int:
    journal = os.environ.get("DS4_NULL_GPU_JOURNAL")
    sources = [word for word in command if word.endswith(".cu")]
    makes_cubin = {"-cubin", "--cubin"} & set(command) and "-o" in command and len(sources) == 1
    if not journal or not makes_cubin:
        os.execv(command[0], command)  # FlashInfer builds objects, under a lock of its own
    source, output = Path(sources[0]), Path(command[command.index("-o") + 1])
    # Each rank names its own scratch files, so those names are left out of the key.
    options = [word for word in command if word not in (str(source), str(output))]
    key = hashlib.sha256(repr(options).encode() + source.read_bytes()).hexdigest()[:16]
    shared = Path(journal).with_name(f"nvcc-{key}.cubin")
    with shared.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if shared.exists():
            shutil.copyfile(shared, output)
            return 0
        with Path(journal).open("a") as file:
            print(json.dumps({"event": "compiled", "text": f"nvcc {key}"}), file=file)
        if (status := subprocess.call(command)) == 0:
            shutil.copyfile(output, shared)
        return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

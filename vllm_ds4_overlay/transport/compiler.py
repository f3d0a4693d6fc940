"""Builds csrc/ for one world size: by the host's C++ compiler, or by NVRTC."""

import ctypes
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from vllm_ds4_overlay.base.bundled import bundled
from vllm_ds4_overlay.base.cache import built_once, digest
from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.transport.abi import BLOCK_THREADS

# No -ffast-math, here or for NVRTC: the order and rounding of the sum are the contract.
HOST_FLAGS = ("-std=c++17", "-O2", "-fno-strict-aliasing", "-shared", "-fPIC")
_CALLS_A_HOST_MAY_REFUSE = (
    "cuInit",
    "cuModuleLoadData",
    "cuIpcGetMemHandle",
    "cuIpcOpenMemHandle",
    "cuMemHost",
)
_LIMITS_OF_A_HOST = ("CUDA_ERROR_OUT_OF_MEMORY", "CUDA_ERROR_NOT_SUPPORTED")


def sources() -> dict[str, bytes]:
    files = sorted(bundled("csrc").iterdir())
    return {file.name: file.read_bytes() for file in files if file.suffix in (".h", ".cu", ".cpp")}


def cpu_fact(name: str) -> str:
    match = re.search(rf"^{name}\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return match[1] if match else ""


def host_library(world: int) -> ctypes.CDLL:
    flags = [*HOST_FLAGS, f"-DDS4_WORLD={world}"]
    if platform.machine() == "x86_64":
        flags.append("-march=native")
    # Machines of different kinds may share a home folder.
    machine = (platform.machine(), platform.libc_ver(), cpu_fact("flags"))
    name = f"all-reduce-{digest(sources(), flags, machine)}.so"
    with built_once(name, lambda: _run_host_compiler(flags)) as path:
        try:
            return ctypes.CDLL(str(path))
        except OSError as error:  # A folder that is mounted `noexec` gives this.
            raise Ds4Error(f"cannot load the compiled kernel: {error}") from None


def _run_host_compiler(flags: list[str]) -> bytes:
    chosen = shlex.split(os.environ.get("CXX", ""))
    candidates = [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]
    compiler = next((words for words in candidates if shutil.which(words[0])), None)
    if compiler is None:
        raise Ds4Error("no C++ compiler was found: install g++, or name one in CXX")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "library.so")
        run = partial(subprocess.run, capture_output=True, text=True)
        command = [*compiler, *flags, "-o", str(library), "-xc++"]
        if (result := run([*command, str(bundled("csrc") / "host.cpp")])).returncode:
            # If the compiler can build something else, the fault is in our source.
            is_our_bug = run([*command, "-"], input="#include <cstdint>").returncode == 0
            kind = RuntimeError if is_our_bug else Ds4Error
            raise kind(f"{compiler[0]} failed: {compiler_error(result.stderr)}")
        return library.read_bytes()


def cubin(world: int, sm: int) -> bytes:
    from cuda.bindings import nvrtc
    from cuda.pathfinder import DynamicLibNotFoundError

    try:
        version = checked(nvrtc.nvrtcVersion)
    except DynamicLibNotFoundError:
        raise Ds4Error("NVRTC was not found: install the CUDA build of torch again") from None
    key = digest(sources(), world, BLOCK_THREADS, version)
    with built_once(f"all-reduce-sm{sm}-{key}.cubin", lambda: run_nvrtc(world, sm)[0]) as path:
        return path.read_bytes()


def run_nvrtc(world: int, sm: int) -> tuple[bytes, str]:
    """Returns the cubin and the log, which counts registers and spills. It needs no GPU."""
    from cuda.bindings import nvrtc

    files = sources()
    headers = {name.encode(): text for name, text in files.items() if name.endswith(".h")}
    options = [
        b"--std=c++17",
        b"--gpu-architecture=sm_%d" % sm,
        b"--generate-line-info",
        b"--ptxas-options=-v",
        b"-DDS4_WORLD=%d" % world,
        b"-DDS4_BLOCK_THREADS=%d" % BLOCK_THREADS,
    ]
    main = (files["kernel.cu"], b"kernel.cu")
    included = (len(headers), list(headers.values()), list(headers))
    (program,) = checked(nvrtc.nvrtcCreateProgram, *main, *included)

    def fetch(get_size: Any, get_bytes: Any) -> bytes:
        buffer = bytearray(*checked(get_size, program))
        checked(get_bytes, program, buffer)
        return bytes(buffer)

    try:
        (failure,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode().rstrip("\0")
        if failure:
            # A chip that this NVRTC does not know is a bad option, and not a fault in our source.
            is_our_bug = failure == nvrtc.nvrtcResult.NVRTC_ERROR_COMPILATION
            kind = RuntimeError if is_our_bug else Ds4Error
            raise kind(f"NVRTC failed for sm_{sm}: {compiler_error(log)}")
        return fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def checked(function: Any, *arguments: Any) -> list[Any]:
    """Calls a function of `cuda.bindings`, and returns what follows its status.

    A failure that the host can cause is a `Ds4Error`. Any other means that we called it wrongly.
    """
    status, *results = function(*arguments)
    if status:
        name = function.__name__
        is_hosts = name.startswith(_CALLS_A_HOST_MAY_REFUSE) or status.name in _LIMITS_OF_A_HOST
        raise (Ds4Error if is_hosts else RuntimeError)(f"{name} failed with {status.name}")
    return results


def compiler_error(log: str) -> str:
    lines = log.strip().splitlines() or ["no message"]
    return next((line for line in lines if "error" in line), lines[0])

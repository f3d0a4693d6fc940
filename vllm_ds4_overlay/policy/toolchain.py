"""What vLLM needs of a host to run V4 on CUDA: nvcc, DeepGEMM, ninja and a new enough driver.

Without them it falls back to other kernels in silence, and crashes once the weights are loaded.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.hardware.backends import (
    MARLIN,
    WO_A_NEEDS_DEEP_GEMM,
    deep_gemm_off,
    is_ampere_or_ada,
    moe_backend_on,
)
from vllm_ds4_overlay.hardware.cards import Capability, dotted
from vllm_ds4_overlay.hardware.gpus import Gpu, nvidia_smi
from vllm_ds4_overlay.policy.fatbin import Version, ptx_needed
from vllm_ds4_overlay.policy.finding import Finding, Status
from vllm_ds4_overlay.policy.patching.status import find_vllm
from vllm_ds4_overlay.policy.request import LaunchRequest
from vllm_ds4_overlay.sharding.plan import Parallelism

_OLDEST_NVCC = (12, 9)
_DEFAULT_CUDA_HOME = "/usr/local/cuda"
_NVCC_SECONDS = 60
# The first driver branch of each CUDA release, and the PTX version that the release writes.
_RELEASES = {
    (12, 8): (570, (8, 7)),
    (12, 9): (575, (8, 8)),
    (13, 0): (580, (9, 0)),
    (13, 1): (590, (9, 1)),
    (13, 2): (595, (9, 2)),
}
_DENSE_KERNEL = "DeepGemmFp8BlockLinearKernel"


def gpu_problems(
    env: Mapping[str, str], gpus: Sequence[Gpu], options: Mapping[str, object], fp8: bool
) -> list[Finding]:
    """Checks this host for these flags, and for GPUs that nvidia-smi has listed."""
    chips = {gpu.chip for gpu in gpus if gpu.chip}
    asked = LaunchRequest({}, Parallelism(1), env).filled("flag", options)
    backends = {asked.moe_backend, asked.draft_moe_backend or asked.moe_backend}
    return list(host_problems(env, chips, backends, fp8, lambda: _driver_cuda(gpus[0], env)))


def host_problems(
    env: Mapping[str, str],
    chips: Collection[Capability],
    moe_backends: Collection[str | None],
    fp8: bool,
    driver_cuda: Callable[[], Version | None],
) -> Iterator[Finding]:
    """Checks the compiler, ninja and the driver. `fp8`: the checkpoint's dense layers are FP8."""
    yield from _nvcc(env)
    if fp8 and not (chips and all(map(is_ampere_or_ada, chips))):
        yield from deep_gemm_switches(env, chips)
    if any(major == 12 for major, _ in chips):
        yield from _ninja(env)
    for chip in sorted(chips):
        chosen = {moe_backend_on(chip, b) for b in moe_backends}
        if MARLIN in chosen and (problem := _marlin(chip, driver_cuda)):
            yield problem
            return


def find_nvcc(env: Mapping[str, str]) -> str | None:
    """Finds nvcc as vLLM and DeepGEMM do: PATH does not make up for a CUDA_HOME without one."""
    path = env.get("PATH", os.defpath)
    on_path = shutil.which("nvcc", path=path)
    home = env.get("CUDA_HOME") or env.get("CUDA_PATH")
    home = home or (str(Path(on_path).parent.parent) if on_path else _DEFAULT_CUDA_HOME)
    chosen = env.get("DG_JIT_NVCC_COMPILER", env.get("DJ_JIT_NVCC_COMPILER"))
    return shutil.which(chosen or f"{home}/bin/nvcc", path=path) if Path(home).exists() else None


def nvcc_version(nvcc: str, env: Mapping[str, str]) -> Version | None:
    with suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(
            [nvcc, "--version"], env=env, capture_output=True, timeout=_NVCC_SECONDS
        )
        if release := re.search(rb"release (\d+)\.(\d+)", done.stdout):
            return int(release[1]), int(release[2])
    return None


def deep_gemm_switches(
    env: Mapping[str, str], chips: Collection[Capability] = ()
) -> Iterator[Finding]:
    """Finds variables that turn DeepGEMM off. With no chips, only those that fail on every chip."""
    for name, value in deep_gemm_off(env, chips).items():
        text = f"{WO_A_NEEDS_DEEP_GEMM}, which needs {name}=1, not {value!r}"
        yield Finding("deep-gemm", Status.FAIL, text, "unset it")
    if _DENSE_KERNEL in env.get("VLLM_DISABLED_KERNELS", "").split(","):
        text = f"{WO_A_NEEDS_DEEP_GEMM}, and VLLM_DISABLED_KERNELS lists {_DENSE_KERNEL}"
        yield Finding("deep-gemm", Status.FAIL, text, "remove it from the list")


def _nvcc(env: Mapping[str, str]) -> Iterator[Finding]:
    need = (
        f"V4's DeepGEMM and TileLang kernels are compiled by nvcc {dotted(_OLDEST_NVCC)} or later"
    )
    fix = "install such a CUDA toolkit, and set CUDA_HOME to the folder that holds its bin/nvcc"
    names = ("DG_JIT_NVCC_COMPILER", "DJ_JIT_NVCC_COMPILER", "CUDA_HOME", "CUDA_PATH")
    told = ", ".join(f"{name}={env[name]}" for name in names if env.get(name))
    if (nvcc := find_nvcc(env)) is None:
        where = f"with {told}" if told else f"on PATH or in {_DEFAULT_CUDA_HOME}"
        yield Finding("nvcc", Status.FAIL, f"{need}, and vLLM finds none {where}", fix)
    elif (version := nvcc_version(nvcc, env)) is None:
        yield Finding("nvcc", Status.FAIL, f"{need}, and `{nvcc} --version` gives no release", fix)
    elif version < _OLDEST_NVCC:
        yield Finding(
            "nvcc", Status.FAIL, f"{need}, and vLLM finds {dotted(version)} at {nvcc}", fix
        )


def _ninja(env: Mapping[str, str]) -> Iterator[Finding]:
    told = env.get("VLLM_HAS_FLASHINFER_CUBIN", "0").strip() not in ("", "0")
    if not (told or find_spec("flashinfer_cubin") or shutil.which("ninja", path=env.get("PATH"))):
        text = "FlashInfer builds V4's attention for this GPU with ninja, which is not on PATH"
        yield Finding(
            "ninja", Status.FAIL, text, "activate vLLM's Python environment, or install ninja"
        )


def _marlin(chip: Capability, driver_cuda: Callable[[], Version | None]) -> Finding | None:
    """Checks that the driver can compile Marlin, the only MoE kernel that is PTX after Ada."""
    libraries = find_vllm().glob("_moe_C*.so") if find_spec("vllm") else ()
    ptx = max(filter(None, (ptx_needed(library, chip) for library in libraries)), default=None)
    if ptx is None:
        return None
    needed = next((c for c, (_, p) in _RELEASES.items() if p >= ptx), (ptx[0] + 4, ptx[1]))
    if (cuda := driver_cuda()) is None or cuda >= needed:
        return None
    branch = f"{_RELEASES[needed][0]} or later" if needed in _RELEASES else "for that release"
    text = (
        f"on compute {dotted(chip)}, this vLLM has Marlin only as PTX from CUDA "
        f"{dotted(needed)}, which a driver for CUDA {dotted(cuda)} cannot compile"
    )
    fix = f"install a driver {branch}, or use the MoE backend {moe_backend_on(chip)}"
    return Finding("driver", Status.FAIL, text, fix)


def _driver_cuda(gpu: Gpu, env: Mapping[str, str]) -> Version | None:
    """The driver's CUDA version. nvidia-smi's figure counts cuda-compat; the branch cannot."""
    if env.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "").strip().lower() in ("1", "true"):
        return None  # vLLM loads those libraries by itself, and its workers then ask them
    with suppress(Ds4Error):
        if said := re.search(r"CUDA Version *: *(\d+)\.(\d+)", nvidia_smi("--version", env=env)):
            return int(said[1]), int(said[2])
    branch = gpu.driver.partition(".")[0]
    known = [c for c, (first, _) in _RELEASES.items() if branch.isdigit() and first <= int(branch)]
    return max(known, default=None)

"""The environment that puts a process on the null GPU."""

import os
import site
import sysconfig
from collections.abc import Mapping
from pathlib import Path

from vllm_ds4_overlay.base.units import GIB
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.hardware.cards import CONTEXT_BYTES, Card, PeerLink
from vllm_ds4_overlay.lab.local_server import LOOPBACK
from vllm_ds4_overlay.lab.rehearsal import build
from vllm_ds4_overlay.launch.host_memory import available_memory

_COMPILER_BYTES = 8 * GIB  # what nvcc takes for one of FlashInfer's CUTLASS sources


def null_gpu_environment(
    card: Card, count: int, inherited: Mapping[str, str] = os.environ
) -> dict[str, str]:
    """The variables to add to `inherited`. The first call builds the null GPU."""
    libraries, cuda = build.libraries(), build.cuda_home()

    def first(variable: str, *entries: Path | str) -> dict[str, str]:
        return {variable: ":".join(filter(None, [*map(str, entries), inherited.get(variable)]))}

    return {
        Variable.NULL_GPU: _describe(card, count),
        # By name, since LD_PRELOAD cannot hold a path with a space.
        **first("LD_PRELOAD", build.DRIVER, build.RUNTIME),
        **first("LD_LIBRARY_PATH", libraries),
        **first("LIBRARY_PATH", libraries),
        # Always this environment's ninja: another version would rebuild all of FlashInfer.
        **first("PATH", cuda / "bin", sysconfig.get_path("scripts")),
        "CUDA_HOME": str(cuda),
        "CUDA_PATH": str(cuda),
        "CUDACXX": str(cuda / "bin/nvcc"),
        "TRITON_LIBCUDA_PATH": str(libraries),
        "VLLM_NCCL_SO_PATH": str(libraries / build.DRIVER),
        "CUTE_DSL_LIBS": str(build.cute_runtime()),
        "FLASHINFER_NO_DOWNLOAD": "1",
        # Its C++ kernels do not depend on the model's sizes, and take five times as long to
        # optimise as to check. The host code that chooses and launches them is compiled in full.
        "FLASHINFER_EXTRA_CUDAFLAGS": "--fdevice-syntax-only -O0",
        "MAX_JOBS": inherited.get("MAX_JOBS") or str(_compile_jobs()),
        # Ranks share one import of vLLM. It forks only if no library has asked CUDA for the chip.
        "FLASHINFER_CUDA_ARCH_LIST": "{}.{}".format(*card.capability),
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
        # A rank may wait for minutes while another compiles.
        "VLLM_ENGINE_READY_TIMEOUT_S": "86400",
        "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "86400",
        **LOOPBACK,
        **_own_caches(inherited),
    }


def _compile_jobs() -> int:
    """As many as the memory holds. ninja would start one for each core, and two more."""
    held = available_memory() // _COMPILER_BYTES
    return max(1, min(held, len(os.sched_getaffinity(0))))


def _describe(card: Card, count: int) -> str:
    """The fields of `Card` in csrc/null_gpu/null_gpu.h."""
    chip = (*card.capability, card.sms, card.threads_per_sm, card.shared_memory_bytes)
    switches = (card.integrated, card.link is not PeerLink.NONE, card.link is PeerLink.NVLINK)
    numbers = (count, *chip, *switches, card.memory_bytes, CONTEXT_BYTES)
    return " ".join([*(str(int(number)) for number in numbers), card.name])


def _own_caches(inherited: Mapping[str, str]) -> dict[str, str]:
    """Autotuners choose by made-up timings here, so no real server may ever read their caches."""
    home = build.cache_folder() / "home"
    home.mkdir(parents=True, exist_ok=True)
    moved = [name for name in inherited if _names_a_cache(name)]
    return {
        **{name: str(home / name.lower()) for name in moved},
        "HOME": str(home),
        "XDG_CACHE_HOME": str(home / ".cache"),
        "XDG_CONFIG_HOME": str(home / ".config"),
        "PYTHONUSERBASE": site.getuserbase(),
        # These two would lie in TMPDIR, which a rehearsal removes.
        "CUTE_DSL_CACHE_DIR": str(home / "cute"),
        "TORCHINDUCTOR_CACHE_DIR": str(home / "inductor"),
    }


def _names_a_cache(variable: str) -> bool:
    *words, last = variable.split("_")
    is_cache = {"CACHE", "WORKSPACE", "TUNING", "AUTOTUNE", "TRITON"} & set(words)
    return bool(is_cache) and last in ("DIR", "ROOT", "PATH", "BASE", "HOME")

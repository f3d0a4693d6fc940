"""The GPUs: whether vLLM runs V4 on them at all, and whether they suit the profile."""

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence

import psutil

from vllm_ds4_overlay.doctor.finding import Finding, Status
from vllm_ds4_overlay.launch.gpus import Gpu
from vllm_ds4_overlay.launch.serving import Serving
from vllm_ds4_overlay.launch.warnings import estimate_if_modelled, misfit
from vllm_ds4_overlay.plan.fit import DEFAULT_GPU_MEM
from vllm_ds4_overlay.units import format_bytes

# By major compute capability. V4's attention has no kernel for any other.
FLASHMLA, FLASHINFER = (9, 10), (10, 12)
_B12X = (12,)
_OLDEST_DRIVER = {12: 525, 13: 580}


def check_gpus(gpus: Sequence[Gpu], cuda: int | None) -> Iterator[Finding]:
    kinds = Counter(
        f"{gpu.name} (compute {gpu.capability}, "
        f"{format_bytes(gpu.total_bytes) if gpu.total_bytes else 'shared memory'})"
        for gpu in gpus
    )
    text = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    if unable := _other_than(gpus, FLASHMLA + FLASHINFER):
        text += f"; vLLM has no DeepSeek V4 attention kernel for GPU {unable}"
        fix = "use Hopper or Blackwell GPUs (compute 9, 10 or 12), and list only those in GPUS"
        yield Finding("gpus", Status.FAIL, text, fix)
    else:
        yield Finding("gpus", Status.OK, f"{text}; driver {gpus[0].driver}")
    driver, oldest = gpus[0].driver, _OLDEST_DRIVER.get(cuda or 0, 0)
    if (major := driver.partition(".")[0]).isdigit() and int(major) < oldest:
        fix = f"install driver {oldest} or later, unless you use NVIDIA's cuda-compat package"
        yield Finding("driver", Status.WARN, f"{driver} is too old for CUDA {cuda}", fix)


def check_suitability(serving: Serving, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    s, kernels = serving.here, serving.kernels
    if len(gpus) < (needed := serving.cluster.gpus_per_node):
        text = f"the profile needs {needed} GPUs on this host, and finds {len(gpus)}"
        yield Finding("gpus", Status.FAIL, text, "compare GPUS and TP with `nvidia-smi -L`")
        return
    b12x = "b12x" in (kernels.moe, kernels.linear, serving.draft_backend)
    for used, majors in ((b12x, _B12X), (kernels.attention, FLASHINFER)):
        if used and (unable := _other_than(gpus, majors)):
            text = f"{s.backend or 'b12x'} does not run on GPU {unable}"
            yield Finding("backend", Status.FAIL, text, "add BACKEND= to use vLLM's defaults")
    share = s.gpu_mem or DEFAULT_GPU_MEM
    for gpu in gpus:
        if gpu.total_bytes and (gpu.used_bytes or 0) > gpu.total_bytes * (1 - share):
            text = f"GPU {gpu.index} has {format_bytes(gpu.used_bytes or 0)} in use already"
            fix = f"stop what `nvidia-smi` lists there, or set GPU_MEM below {share}"
            yield Finding("memory", Status.WARN, text, fix)
    if (s.numa_bind or s.numa_nodes) and not shutil.which("numactl"):
        text = "NUMA binding needs numactl, which is not on PATH"
        yield Finding("numa", Status.FAIL, text, "install numactl, or set NUMA_BIND=0")
    yield from _fit(serving, gpus)


def _fit(serving: Serving, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    cards = tuple(gpu.total_bytes or psutil.virtual_memory().total for gpu in gpus)
    if len(cards) != serving.cluster.tp * serving.here.pp:  # other nodes are taken to be alike
        cards = serving.here.card_memory or (min(cards),)
    if fault := misfit(serving, cards):
        fix = "lower MAX_BATCHED or MAX_MODEL_LEN, drop the draft, or add GPUs"
        yield Finding("memory", Status.WARN, fault, fix)
    elif found := estimate_if_modelled(serving, cards):
        yield Finding("memory", Status.OK, f"fits, with about {found.kv_tokens:,} KV tokens")


def _other_than(gpus: Sequence[Gpu], majors: Sequence[int]) -> str:
    majors_found = [(gpu.index, gpu.capability.partition(".")[0]) for gpu in gpus]
    return ", ".join(i for i, major in majors_found if major.isdigit() and int(major) not in majors)

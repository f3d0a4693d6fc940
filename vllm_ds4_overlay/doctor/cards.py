"""The GPUs: whether vLLM runs V4 on them at all, and whether they suit the profile."""

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence

from vllm_ds4_overlay.doctor.finding import Finding, Status
from vllm_ds4_overlay.doctor.memory import check_memory
from vllm_ds4_overlay.launch.gpus import Gpu
from vllm_ds4_overlay.launch.serving import Serving
from vllm_ds4_overlay.units import format_bytes

# By major compute capability. V4's attention has no kernel for any other.
FLASHMLA, FLASHINFER = (9, 10), (10, 12)
_B12X, _HOPPER = (12,), (9,)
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
    attention = serving.attention_backend or ""
    needs = {
        "b12x": _B12X if "b12x" in (kernels.moe, serving.draft and serving.draft_backend) else None,
        attention: {"FLASHINFER": FLASHINFER, "FLASHMLA": FLASHMLA}.get(attention.split("_")[0]),
        "the linear backend flashinfer_cutlass": (
            _HOPPER if serving.options.get("--linear-backend") == "flashinfer_cutlass" else None
        ),
    }
    for name, majors in needs.items():
        if majors and (unable := _other_than(gpus, majors)):
            text = f"{name} does not run on GPU {unable}"
            fix = "add BACKEND= and drop any backend flag, to use vLLM's defaults"
            yield Finding(
                "backend", Status.FAIL, f"{s.backend}: {text}" if s.backend else text, fix
            )
    if (s.numa_bind or s.numa_nodes) and not shutil.which("numactl"):
        text = "NUMA binding needs numactl, which is not on PATH"
        yield Finding("numa", Status.FAIL, text, "install numactl, or set NUMA_BIND=0")
    yield from check_memory(serving, gpus)


def _other_than(gpus: Sequence[Gpu], majors: Sequence[int]) -> str:
    majors_found = [(gpu.index, gpu.capability.partition(".")[0]) for gpu in gpus]
    return ", ".join(i for i, major in majors_found if major.isdigit() and int(major) not in majors)

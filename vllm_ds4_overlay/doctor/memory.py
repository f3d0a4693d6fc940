"""Whether a launch fits the memory that this host's GPUs have free."""

from collections.abc import Iterator, Sequence

import psutil

from vllm_ds4_overlay.doctor.finding import Finding, Status
from vllm_ds4_overlay.launch.gpus import Gpu
from vllm_ds4_overlay.launch.memory import estimate_if_modelled, misfit
from vllm_ds4_overlay.launch.serving import Serving
from vllm_ds4_overlay.plan.fit import DEFAULT_GPU_MEM
from vllm_ds4_overlay.units import format_bytes


def check_memory(serving: Serving, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    share = serving.here.gpu_mem or DEFAULT_GPU_MEM
    for gpu in gpus:
        if gpu.total_bytes and (gpu.used_bytes or 0) > gpu.total_bytes * (1 - share):
            text = f"GPU {gpu.index} has {format_bytes(gpu.used_bytes or 0)} in use already"
            fix = f"stop what `nvidia-smi` lists there, or set GPU_MEM below {share}"
            yield Finding("memory", Status.WARN, text, fix)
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

"""Checks that vLLM can use the GPUs, and that they suit the profile and have room for it."""

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from vllm_ds4_overlay.base.errors import BadInputError, NoPlanError
from vllm_ds4_overlay.base.units import MIB, format_bytes
from vllm_ds4_overlay.estimate.fit import ERROR_BYTES
from vllm_ds4_overlay.estimate.host import HostTables
from vllm_ds4_overlay.hardware.backends import attention_on
from vllm_ds4_overlay.hardware.gpus import Gpu, check_serve_together
from vllm_ds4_overlay.launch.checks import request_of
from vllm_ds4_overlay.launch.deployment import Deployment
from vllm_ds4_overlay.launch.memory import (
    engram_option,
    estimate_if_modelled,
    estimate_of,
    flag_bytes,
    misfit,
    unmodelled,
)
from vllm_ds4_overlay.policy.architectures import LAUNCH_RULES
from vllm_ds4_overlay.policy.finding import Finding, Status
from vllm_ds4_overlay.policy.refusals import check_attention_on, check_experts_on, check_request

_OLDEST_DRIVER = {12: 525, 13: 580}


def check_gpus(gpus: Sequence[Gpu], cuda: int | None) -> Iterator[Finding]:
    kinds = Counter(
        f"{gpu.name} (compute {gpu.capability}, "
        f"{format_bytes(gpu.total_bytes) if gpu.total_bytes else 'shared memory'})"
        for gpu in gpus
    )
    text = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    if unable := ", ".join(gpu.index for gpu in gpus if gpu.chip and not attention_on(gpu.chip)):
        text += f"; there is no DeepSeek V4 attention kernel for GPU {unable}"
        fix = "use Ampere or later GPUs (compute 8, 9, 10 or 12), and list only those in GPUS"
        yield Finding("gpus", Status.FAIL, text, fix)
    else:
        yield Finding("gpus", Status.OK, f"{text}; driver {gpus[0].driver}")
    driver, oldest = gpus[0].driver, _OLDEST_DRIVER.get(cuda or 0, 0)
    if (major := driver.partition(".")[0]).isdigit() and int(major) < oldest:
        fix = f"install driver {oldest} or later, unless you use NVIDIA's cuda-compat package"
        yield Finding("driver", Status.WARN, f"{driver} is too old for CUDA {cuda}", fix)


def check_alike(gpus: Sequence[Gpu]) -> Iterator[Finding]:
    """Only warns, since a launch need not take all of these GPUs."""
    try:
        check_serve_together(gpus)
    except BadInputError as error:
        text, _, fix = str(error).rpartition(". ")
        yield Finding("gpus", Status.WARN, text, fix)


def check_suitability(deployment: Deployment, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    s = deployment.here
    if len(gpus) < (needed := deployment.cluster.gpus_per_node):
        text = f"the profile needs {needed} GPUs on this host, and finds {len(gpus)}"
        yield Finding("gpus", Status.FAIL, text, "compare GPUS and TP with `nvidia-smi -L`")
        return
    if refusal := _refusal_on(deployment, gpus):
        yield refusal
        if refusal.check == "gpus":
            return
    if (s.numa_bind or s.numa_nodes) and not shutil.which("numactl"):
        text = "NUMA binding needs numactl, which is not on PATH"
        yield Finding("numa", Status.FAIL, text, "install numactl, or set NUMA_BIND=0")
    yield from check_memory(deployment, gpus)


def _refusal_on(deployment: Deployment, gpus: Sequence[Gpu]) -> Finding | None:
    """What the start would refuse once it knows the chip."""
    request = request_of(deployment)
    for chip in dict.fromkeys(gpu.chip for gpu in gpus if gpu.chip):
        try:
            check_request(replace(request, chip=chip))
            if deployment.config is None:  # then only its kernels can be judged
                check_attention_on(chip, request, deployment.architecture)
                check_experts_on(chip, request, None)
        except BadInputError as error:
            text = f"GPU {', '.join(gpu.index for gpu in gpus if gpu.chip == chip)}: {error}"
            fix = "`vllm-ds4 plan` says what these GPUs can serve"
            runs_on = LAUNCH_RULES[deployment.architecture].runs_on
            if isinstance(error, NoPlanError) or not runs_on(chip):
                return Finding("gpus", Status.FAIL, text, fix)
            if backend := deployment.here.backend:
                fix = f"BACKEND={backend} chooses kernels, and BACKEND= leaves that to vLLM; {fix}"
            return Finding("backend", Status.FAIL, text, fix)
    return None


def check_host_memory(deployment: Deployment, available: int) -> Iterator[Finding]:
    """Checks the room for what this node's ranks pin: tables, weights and the KV cache."""
    cluster = deployment.cluster
    count = min(cluster.gpus_per_node, cluster.tp)
    weights, is_certain = _offloaded_weights(deployment)
    cache = flag_bytes(deployment, "--kv-offloading-size") * count // cluster.tp
    sizes = {"--cpu-offload-gb": weights, "--kv-offloading-size": cache}
    flags = " and ".join(flag for flag, size in sizes.items() if size)
    least, most = weights * is_certain + cache, 2 * weights + cache
    room = f"of host memory, and {format_bytes(available)} is available"
    fix = f"lower {flags}, or add memory to this host or container"
    if least > available:
        yield Finding(
            "host memory",
            Status.FAIL,
            f"with {flags}, this node needs {format_bytes(least)} {room}",
            fix,
        )
        return
    if deployment.model is not None and engram_option(deployment, "cpu_offload") is not False:
        first = deployment.here.node_rank * count % cluster.tp
        tables = HostTables.of(deployment.model, cluster.tp)
        nodes = cluster.nodes if deployment.here.pp > 1 else 1  # the tables' stages may be on any
        huge_pages = bool(engram_option(deployment, "use_thp"))
        ranks = range(first, first + count)
        if shortage := tables.shortage(ranks, (available - least) * nodes, huge_pages):
            beside = f" beside {flags}" * bool(least)
            yield Finding("host memory", Status.FAIL, shortage[0] + beside, shortage[1])
            return
        most += sum((tables.exact if huge_pages else tables.pinned)[first : ranks.stop]) // nodes
    if most > available:  # torch rounds each pinned weight up to a power of two
        text = f"with {flags}, this node may pin up to {format_bytes(most)} {room}"
        yield Finding("host memory", Status.WARN, text, fix)


def _offloaded_weights(deployment: Deployment) -> tuple[int, bool]:
    """The most that this node's ranks move to the host, and whether they surely move as much."""
    each, ranks = flag_bytes(deployment, "--cpu-offload-gb"), deployment.cluster.gpus_per_node
    if not each or (found := estimate_of(deployment, ())) is None:
        return each * ranks, False
    moved = sum(min(each, gpu.weight_bytes) for gpu in found.gpus) * ranks // len(found.gpus)
    return moved, not deployment.has_flag("--cpu-offload-params", "--offload-group-size")


def check_memory(deployment: Deployment, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    """Checks the fit in the memory that is free, since vLLM makes do with what others leave."""
    for gpu in gpus:
        if (gpu.used_bytes or 0) > ERROR_BYTES:
            text = f"GPU {gpu.index} has {format_bytes(gpu.used_bytes or 0)} in use already"
            yield Finding("memory", Status.WARN, text, "stop what `nvidia-smi` lists there")
    cards = tuple(max(MIB, gpu.cuda_bytes - (gpu.used_bytes or 0)) for gpu in gpus)
    if len(cards) != deployment.cluster.tp * deployment.here.pp:
        # Other nodes are taken to be alike.
        cards = deployment.here.card_memory or (min(cards),)
    chip = gpus[0].chip
    if fault := misfit(deployment, cards, chip):
        fix = "lower MAX_BATCHED, MAX_NUM_SEQS or MAX_MODEL_LEN, drop the draft, or add GPUs"
        yield Finding("memory", Status.WARN, fault, fix)
    elif found := estimate_if_modelled(deployment, cards, chip):
        yield Finding("memory", Status.OK, f"fits, with about {found.kv_tokens:,} KV tokens")
    else:
        why = " or ".join(unmodelled(deployment)) or "a model whose config it cannot read here"
        text = f"the fit is not checked, since the estimate does not cover {why}"
        yield Finding("memory", Status.UNKNOWN, text, "`vllm-ds4 rehearse` measures it")

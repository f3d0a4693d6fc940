"""The vLLM flags and the environment of one node."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.units import KIB
from vllm_ds4_overlay.base.values import SWITCHES
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.hardware.backends import B12X, FORCE_A16
from vllm_ds4_overlay.launch.deployment import Deployment
from vllm_ds4_overlay.launch.flags import COMPILATION, SPECULATIVE, Options, merged
from vllm_ds4_overlay.launch.keys import Settings
from vllm_ds4_overlay.launch.memory import estimate_of
from vllm_ds4_overlay.launch.user_flags import FLAG_OF_FIELD
from vllm_ds4_overlay.transport.settings import AllReduceSettings

_ONESHOT_MAX_BYTES = 64 * KIB  # the write-up's launcher assumes this beside a minimum
_NO_CUSTOM_ALL_REDUCE = "--disable-custom-all-reduce"
_KV_OFFLOAD, _ALLOCATOR = "--kv-offloading-size", "PYTORCH_CUDA_ALLOC_CONF"
_NO_USAGE_STATS = "VLLM_NO_USAGE_STATS"  # vLLM sends them unless this is exactly 1
_PARSER_FLAGS = ("--tokenizer-mode", "--reasoning-parser", "--tool-call-parser")


def node_options(deployment: Deployment, node: int) -> Options:
    """One node's vLLM flags, the user's included."""
    options = merged(_from_keys(deployment, node), deployment.options)
    if _is_p2p_off(deployment) and not options[_NO_CUSTOM_ALL_REDUCE]:
        fault = "vLLM's custom all-reduce makes peer copies; drop the flag that enables it"
        raise deployment.profile.error(fault, "p2p")
    if _KV_OFFLOAD in options and not _offloads(deployment, node, str(options[_KV_OFFLOAD])):
        del options[_KV_OFFLOAD]
    return options


def _offloads(deployment: Deployment, node: int, size: str) -> bool:
    """Whether the KV cache is offloaded. Launch files write 0 for no, which vLLM cannot start."""
    if not re.fullmatch(r"[0-9]+\.?[0-9]*|\.[0-9]+", size):
        raise deployment.profile.error("KV_OFFLOADING_SIZE is a number of GiB, such as 40 or 5.5")
    if not float(size):
        return False
    allocator = {**os.environ, **deployment.profile.passed(node)}.get(_ALLOCATOR, "")
    has_own_pool = deployment.has_flag("--enable-cumem-allocator", "--enable-sleep-mode")
    if "expandable_segments:True" in allocator and not has_own_pool:
        fault = f"vLLM cannot offload KV from expandable segments; take them out of {_ALLOCATOR}"
        raise deployment.profile.error(fault, _ALLOCATOR, node=node)
    return True


def _from_keys(deployment: Deployment, node: int) -> Options:
    s, cluster, kernels = deployment.cluster.settings[node], deployment.cluster, deployment.kernels
    by_field = {
        "tp": cluster.tp,
        "pp": s.pp if s.pp > 1 else None,
        "dp": s.dp if s.dp > 1 else None,
        **s.model_dump(include={"revision", "served_model_name"}),
        **({} if node else {"host": s.host, "port": s.port}),
        **s.model_dump(include={"max_model_len", "max_num_seqs", "max_batched", "gpu_mem"}),
        "moe_backend": kernels.moe,
    }
    if cluster.nodes > 1:
        by_field |= {"nnodes": cluster.nodes, "node_rank": node}
        by_field |= {"master_addr": cluster.addresses[0], "master_port": s.master_port}
    return {
        **{FLAG_OF_FIELD[name]: value for name, value in by_field.items()},
        "--headless": node > 0 or None,
        "--attention-backend": kernels.attention,
        "--kv-cache-dtype": s.kv_cache_dtype,
        "--kv-cache-memory-bytes": s.kv_cache_memory,
        SPECULATIVE: _speculation(deployment),
        COMPILATION: _graphs(deployment) or None,
        _NO_CUSTOM_ALL_REDUCE: _is_p2p_off(deployment) or None,
        **_numa(deployment, s, node),
        "--enable-prefix-caching": True,
        "--enable-chunked-prefill": True,
        "--async-scheduling": True,
        "--enable-prompt-tokens-details": True,
        **_of_the_architecture(deployment),
    }


def _of_the_architecture(deployment: Deployment) -> Options:
    """For a model that is not known yet, vLLM and the plugin choose these at the start."""
    if (architecture := deployment.known_architecture) is None:
        return {}
    return {
        "--block-size": architecture.BLOCK_SIZE,
        # Without the parsers, tool calls and reasoning leak into the content as markup.
        **dict.fromkeys(_PARSER_FLAGS, architecture.PARSER),
        "--enable-auto-tool-choice": True,
    }


def _graphs(deployment: Deployment) -> dict[str, Any]:
    s = deployment.here
    config: dict[str, Any] = {"cudagraph_mode": s.cudagraph_mode} if s.cudagraph_mode else {}
    if s.graph and not deployment.has_flag("--cudagraph-capture-sizes"):
        config |= {
            "max_prefill_cudagraph_capture_tokens": s.graph,
            "max_decode_cudagraph_capture_tokens": s.graph,
            "max_decode_cudagraph_capture_requests": s.graph // (deployment.draft_tokens + 1),
        }
    return config


def _is_p2p_off(deployment: Deployment) -> bool:
    """Whether any node has P2P=0, since all ranks must set up the same collectives."""
    return any(s.p2p is False for s in deployment.cluster.settings)


def _speculation(deployment: Deployment) -> dict[str, Any] | None:
    if deployment.draft is None:
        return None
    config = {
        "method": deployment.draft,
        "num_speculative_tokens": deployment.draft_tokens,
        "draft_sample_method": deployment.here.draft_sample_method,
    }
    return config | ({"moe_backend": deployment.draft_backend} if deployment.draft_backend else {})


def _numa(deployment: Deployment, s: Settings, node: int) -> Options:
    """The NUMA flags. Without any, vLLM binds where it safely can."""
    nodes = s.numa_nodes
    if nodes and s.numa_bind is False:
        raise deployment.profile.error("keep one of them", "numa_bind", "numa_nodes", node=node)
    if nodes and len(nodes) < deployment.cluster.gpus_per_node:
        raise deployment.profile.error("give a NUMA node for each GPU", "numa_nodes", node=node)
    if s.numa_bind is False:
        return {"--numa-bind": False}
    if s.numa_bind and not nodes and node == s.node_rank:
        # vLLM's own search gives up on a host with one node, and under a CPU limit.
        found = [gpu.numa_node() for gpu in deployment.local_gpus]
        nodes = () if None in found else tuple(number or 0 for number in found)
    return {"--numa-bind": bool(s.numa_bind or nodes) or None, "--numa-bind-nodes": nodes or None}


def node_environment(deployment: Deployment, node: int, stages: Sequence[int]) -> dict[str, str]:
    """The variables that the profile adds on one node, secrets included."""
    profile, environment = deployment.profile, deployment.profile.passed(node)
    for name, variable, value in _derived(deployment, node, stages):
        if value is None:
            continue
        text = str(int(value)) if isinstance(value, bool) else str(value)
        key, direct = profile.entry(name, node), profile.entry(variable, node)
        if key and direct and key.layer == direct.layer and environment[variable] != text:
            raise direct.error(f"contradicts {key}, which sets it to {text}; keep one of them")
        if not name and os.environ.get(variable):
            continue  # a default gives way to what the server inherits
        if not direct or (key and key.layer >= direct.layer):
            environment[variable] = text
    if SWITCHES.get({**os.environ, **environment}.get(_NO_USAGE_STATS, "").lower(), True):
        environment[_NO_USAGE_STATS] = "1"
    try:
        AllReduceSettings.from_env({**os.environ, **environment})
    except BadInputError as error:
        ours = [name for name in environment if name.startswith(Variable.ALLREDUCE)]
        names = ("pcie_oneshot_min_size", "pcie_oneshot_max_size", *ours)
        raise profile.error(str(error), *names, node=node) from None
    return {str(name): value for name, value in sorted(environment.items())}


def _derived(
    deployment: Deployment, node: int, stages: Sequence[int]
) -> Iterator[tuple[str, str, object]]:
    """The field that a variable comes from (empty for a default), the variable, and its value."""
    s = deployment.cluster.settings[node]
    if s.gpus:
        yield "gpus", "CUDA_VISIBLE_DEVICES", ",".join(s.gpus)
    if not deployment.simulated:  # so that GPUS and CARD_MEMORY go by nvidia-smi's numbers
        yield "", "CUDA_DEVICE_ORDER", "PCI_BUS_ID"
    if s.backend and deployment.kernels.moe == B12X:
        unforced = False if deployment.env.get(FORCE_A16) else None
        yield "backend", FORCE_A16, deployment.kernels.a16 or unforced
    yield "breakable_cudagraph", "VLLM_USE_BREAKABLE_CUDAGRAPH", s.breakable_cudagraph
    yield "layout", Variable.LAYOUT, s.layout
    if deployment.profile.entry("pcie_allreduce"):
        mode = {True: "on", False: "off", None: "auto"}[s.pcie_allreduce]
        yield "pcie_allreduce", Variable.ALLREDUCE, mode
    flag_is_ours = _is_p2p_off(deployment) and not deployment.has_flag(_NO_CUSTOM_ALL_REDUCE)
    if flag_is_ours and s.pcie_allreduce is None:
        yield "pcie_allreduce", Variable.ALLREDUCE, "on"  # at auto, it would obey that flag
    yield "pcie_oneshot_min_size", Variable.ALLREDUCE_MIN_SIZE, s.pcie_oneshot_min_size
    if s.pcie_oneshot_max_size is not None:
        yield "pcie_oneshot_max_size", Variable.ALLREDUCE_MAX_SIZE, s.pcie_oneshot_max_size
    elif s.pcie_oneshot_min_size is not None:
        yield "", Variable.ALLREDUCE_MAX_SIZE, _ONESHOT_MAX_BYTES
    single_channel = s.pcie_oneshot_single_channel
    yield "pcie_oneshot_single_channel", Variable.ALLREDUCE_SINGLE_CHANNEL, single_channel
    if s.p2p is False:
        yield "p2p", "NCCL_P2P_DISABLE", True
    yield "p2p", Variable.ALLREDUCE_P2P, s.p2p
    yield "address", "VLLM_HOST_IP", deployment.cluster.addresses[node]
    if stages:
        yield "pp_layers", "VLLM_PP_LAYER_PARTITION", ",".join(map(str, stages))


def layers_by_stage(deployment: Deployment) -> tuple[int, ...]:
    """Empty for a launch with one stage."""
    s = deployment.here
    if s.pp_layers and len(s.pp_layers) != s.pp:
        raise deployment.profile.error("give one number for each stage", "pp_layers", "pp")
    if s.pp == 1:
        return ()
    cards = s.card_memory or ()
    if not cards and deployment.cluster.nodes == 1 and s.dp == 1:
        cards = tuple(gpu.total_bytes for gpu in deployment.local_gpus if gpu.total_bytes)
    if found := estimate_of(deployment, cards):
        return tuple(map(len, found.stages))
    if s.pp_layers:
        return s.pp_layers
    why = deployment.unplanned or "its config.json is not on this host"
    fault = f"cannot split {deployment.checkpoint(s.node_rank)}: {why}. Set PP_LAYERS"
    raise deployment.profile.error(fault, "pp")

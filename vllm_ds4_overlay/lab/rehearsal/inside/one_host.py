"""A profile's nodes all run on this host. They must not find that out, nor use up its memory.

Weights, tables and caches that vLLM keeps in host memory stay address space, and take no RAM.
"""

import os
from collections.abc import Callable
from unittest.mock import patch

import torch
import torch.distributed as dist

from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.plugin.hooks import Hooks

HOOKS = Hooks(until="never: a rehearsal has one host")


def _node() -> str:
    return os.environ.get(Variable.NULL_GPU_NODE, "0")


@HOOKS.wrap(
    "vllm_ds4_overlay.plugin.peer_access:host_identity",
    "vllm_ds4_overlay.transport.startup:host_identity",
    reason="our all-reduce and the test of peer-to-peer are for ranks of one host",
)
def _host_of_this_node(original: Callable[[], tuple[str, int]]) -> tuple[str, int]:
    boot, namespace = original()
    return f"{boot} of node {_node()}", namespace


@HOOKS.wrap(
    "vllm.distributed.parallel_state:in_the_same_node_as",
    "vllm.distributed.device_communicators.nvlink_fabric:in_the_same_node_as",
    reason="vLLM takes ranks that can share memory for ranks of one node",
)
def _in_the_same_node(
    original: Callable[..., list[bool]], pg: object, source_rank: int = 0
) -> list[bool]:
    if not isinstance(pg, dist.ProcessGroup):
        return original(pg, source_rank)
    nodes = [""] * pg.size()
    dist.all_gather_object(nodes, _node(), group=pg)
    return [node == nodes[source_rank] for node in nodes]


@HOOKS.wrap(
    "vllm.model_executor.model_loader.dummy_loader:initialize_single_dummy_weight",
    reason="it would write every page of a weight in host memory",
)
def _fill_unless_on_host(
    original: Callable[..., None], param: torch.Tensor, *args: object, **options: object
) -> None:
    if not param.is_cpu:
        original(param, *args, **options)


@HOOKS.wrap(
    "vllm.model_executor.offloader.uva:UVAOffloader._maybe_offload_to_cpu",
    reason="it pins each weight by copying it on the CPU",
)
def _pin_without_copying(original: Callable[..., object], *args: object, **named: object) -> object:
    with patch.object(torch.Tensor, "pin_memory", lambda t: torch.empty_like(t, pin_memory=True)):
        return original(*args, **named)


@HOOKS.wrap(
    "vllm.v1.kv_offload.cpu.shared_offload_region:_madvise_populate_write",
    "vllm.v1.kv_offload.cpu.shared_offload_region:SharedOffloadRegion.prefault",
    "vllm.models.deepseek_v41.common.engram:_allocate_huge_page_storage",
    reason="it touches every page of the offloaded KV cache, or of V4.1's tables",
)
def _untouched(*_arguments: object) -> None:
    """Without huge pages, vLLM pins a table's memory in the usual way."""

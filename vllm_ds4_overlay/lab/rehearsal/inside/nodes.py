"""A profile's nodes all run on this host, and must not find out that they share it."""

import os
from collections.abc import Callable

import torch.distributed as dist

from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.plugin.hooks import Hook


def _node() -> str:
    return os.environ.get(Variable.NULL_GPU_NODE, "0")


def _host_of_this_node(original: Callable[[], tuple[str, int]]) -> tuple[str, int]:
    boot, namespace = original()
    return f"{boot} of node {_node()}", namespace


def _in_the_same_node(
    original: Callable[..., list[bool]], pg: object, source_rank: int = 0
) -> list[bool]:
    if not isinstance(pg, dist.ProcessGroup):
        return original(pg, source_rank)
    nodes = [""] * pg.size()
    dist.all_gather_object(nodes, _node(), group=pg)
    return [node == nodes[source_rank] for node in nodes]


_ALWAYS = "never: a rehearsal has one host"
HOOKS = (
    *(
        Hook(
            f"vllm.distributed.{module}:in_the_same_node_as",
            ("pg", "source_rank"),
            wrapper=_in_the_same_node,
            reason="vLLM takes ranks that can share memory for ranks of one node",
            until=_ALWAYS,
        )
        for module in ("parallel_state", "device_communicators.nvlink_fabric")
    ),
    *(
        Hook(
            f"vllm_ds4_overlay.{module}:host_identity",
            wrapper=_host_of_this_node,
            reason="our all-reduce and the test of peer-to-peer are for ranks of one host",
            until=_ALWAYS,
        )
        for module in ("plugin.peer_access", "transport.startup")
    ),
)

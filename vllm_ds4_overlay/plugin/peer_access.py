"""Applies the peer-to-peer rule to NCCL and to all of vLLM, before either has a communicator."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from vllm_ds4_overlay.base.log import logger
from vllm_ds4_overlay.hardware.p2p import NCCL_WITHOUT_P2P, check_all2all_without_p2p
from vllm_ds4_overlay.transport.all_reduce import disable_broken_p2p, disable_forbidden_p2p
from vllm_ds4_overlay.transport.bootstrap import GlooGroup
from vllm_ds4_overlay.transport.segment import host_identity

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# vLLM's own users of peer memory, none of which looks at NCCL's variables.
_VLLM_WITHOUT_P2P = {
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC": "0",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_USE_NCCL_SYMM_MEM": "0",
    "VLLM_PP_TRANSPORT": "nccl",
}


def find_objection(group: dist.ProcessGroup, device: torch.device, self_test: bool) -> str:
    """Collective over all workers. Why none of them may use P2P, or an empty string."""
    if objection := disable_forbidden_p2p(group, device):
        return objection
    if not self_test or device.type != "cuda":
        return ""
    everyone = GlooGroup(group)
    hosts = everyone.gather(host_identity())
    by_host = [[r for r, host in enumerate(hosts) if host == one] for one in dict.fromkeys(hosts)]
    neighbours, _ = dist.new_subgroups_by_enumeration(by_host, backend="gloo")
    assert isinstance(neighbours, dist.ProcessGroup)
    faults = everyone.gather(disable_broken_p2p(neighbours, device))
    return next((f"it failed its self-test: {fault}" for fault in faults if fault), "")


def turn_off(vllm_config: VllmConfig, why: str) -> None:
    from vllm.distributed import set_custom_all_reduce

    parallel = vllm_config.parallel_config
    if parallel.enable_expert_parallel:
        check_all2all_without_p2p(parallel.all2all_backend, why)
    replaced = [n for n, value in _VLLM_WITHOUT_P2P.items() if os.environ.get(n, value) != value]
    os.environ.update(NCCL_WITHOUT_P2P | _VLLM_WITHOUT_P2P)
    set_custom_all_reduce(False)
    vllm_config.compilation_config.pass_config.fuse_allreduce_rms = False
    if replaced or dist.get_rank() == 0:
        note = f"; this overrides {', '.join(replaced)}" if replaced else ""
        logger.warning("DS4 peer-to-peer is off, for NCCL and vLLM too: %s%s", why, note)

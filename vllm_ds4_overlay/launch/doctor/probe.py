"""The child's side of the link checks: `python -m <this> copies|stock|ours cuda|cpu RANKS`."""

import sys
from functools import partial
from itertools import permutations

import torch
import torch.distributed as dist

from vllm_ds4_overlay.base.child import report
from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.transport.all_reduce import AllReduce, StockAllReduce
from vllm_ds4_overlay.transport.bootstrap import BootstrapGroup
from vllm_ds4_overlay.transport.tools.launcher import run_ranks

_ELEMENTS = (8, 1 << 14, 1 << 21)  # drivers and NCCL take another path for each of these sizes
_PRIME = 8191


def _pattern(count: int, seed: int) -> torch.Tensor:
    """Never zero, and whole numbers so small that any order of summing is exact."""
    return ((torch.arange(count) * (2 * seed + 3) + seed) % _PRIME + 1).float()


def copy_verdict(source: torch.device, target: torch.device, seed: int) -> str:
    if source.type == "cuda" and not torch.cuda.can_device_access_peer(source, target):
        return "none"
    for count in _ELEMENTS:
        sent = _pattern(count, seed)
        received = torch.zeros(count, device=target)
        received.copy_(sent.to(source))
        if not torch.equal(received := received.cpu(), sent):
            return "wrong" if received.any() else "zeros"
    return "ok"


def _copies(kind: str, ranks: int) -> None:
    for seed, (source, target) in enumerate(permutations(range(ranks), 2)):
        verdict = copy_verdict(torch.device(kind, source), torch.device(kind, target), seed)
        report([source, target, verdict])


def _sum(ours: bool, group: BootstrapGroup, device: torch.device) -> str:
    world = dist.group.WORLD
    assert world is not None
    transport = AllReduce(world, device) if ours else None
    reduce = transport.all_reduce if transport else StockAllReduce(world, device)
    for count in _ELEMENTS:
        terms = torch.stack([_pattern(count, rank) for rank in range(group.size)])
        if not torch.equal(reduce(terms[group.rank].to(device)).cpu(), terms.sum(0)):
            raise Ds4Error(f"rank {group.rank} got a wrong sum of {count} elements")
    if transport is None:
        return ""
    with transport:
        return transport.describe()


def main(probe: str, kind: str, ranks: int) -> None:
    if probe == "copies":
        _copies(kind, ranks)
    else:
        on = "gpus" if kind == "cuda" else "cpu"
        report(run_ranks(partial(_sum, probe == "ours"), ranks, on, timeout=1e6)[0])


if __name__ == "__main__":
    from vllm_ds4_overlay.launch.doctor import probe  # the ranks import their job by this name

    probe.main(sys.argv[1], sys.argv[2], int(sys.argv[3]))

"""The uneven collectives of data parallelism, which vLLM's CPU communicator lacks."""

from typing import Any

import torch
from torch import Tensor

from vllm_ds4_overlay.reference.rules import KernelRuleError


def all_gatherv(
    communicator: Any, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
) -> Tensor | list[Tensor]:
    if isinstance(input_, list):
        return [_gather(communicator, tensor, dim, sizes) for tensor in input_]
    return _gather(communicator, input_, dim, sizes)


def _gather(communicator: Any, tensor: Tensor, dim: int, sizes: list[int] | None) -> Tensor:
    parts: list[Any] = [None] * communicator.world_size
    torch.distributed.all_gather_object(parts, tensor.clone(), group=communicator.cpu_group)
    lengths = [len(part) for part in parts]
    if dim != 0 or lengths != list(sizes or lengths[:1] * len(parts)):
        raise KernelRuleError(f"NCCL gathers the rows that it was told of ({sizes}), not {lengths}")
    return torch.cat(parts)


def reduce_scatterv(
    communicator: Any, input_: Tensor, dim: int = -1, sizes: list[int] | None = None
) -> Tensor:
    total = input_.to(torch.float32, copy=True)
    torch.distributed.all_reduce(total, group=communicator.cpu_group)
    ranks = communicator.world_size
    parts = total.split(sizes or [total.shape[dim] // ranks] * ranks, dim)
    return parts[communicator.rank_in_group].to(input_.dtype).contiguous()

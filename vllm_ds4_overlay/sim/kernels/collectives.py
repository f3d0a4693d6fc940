"""The uneven collectives of data parallelism, which vLLM's CPU communicator lacks."""

from typing import Any

import torch
from torch import Tensor


def all_gatherv(
    communicator: Any, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
) -> Tensor | list[Tensor]:
    if isinstance(input_, list):
        return [_gather(communicator, tensor, dim) for tensor in input_]
    return _gather(communicator, input_, dim)


def _gather(communicator: Any, tensor: Tensor, dim: int) -> Tensor:
    parts: list[Any] = [None] * communicator.world_size
    torch.distributed.all_gather_object(parts, tensor.clone(), group=communicator.cpu_group)
    return torch.cat(parts, dim)


def reduce_scatterv(
    communicator: Any, input_: Tensor, dim: int = -1, sizes: list[int] | None = None
) -> Tensor:
    total = input_.to(torch.float32, copy=True)
    torch.distributed.all_reduce(total, group=communicator.cpu_group)
    parts = total.split(sizes or total.shape[dim] // communicator.world_size, dim)
    return parts[communicator.rank_in_group].to(input_.dtype).contiguous()

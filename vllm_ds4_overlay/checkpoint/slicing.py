"""Copies a rank's part of a stored tensor into place, and writes the padding around it."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import torch

from vllm_ds4_overlay.sharding.shards import Shard
from vllm_ds4_overlay.sharding.tensors import TensorSpec

_MOST_THREADS = 4
_MOST_WAITING = 64  # each keeps its source alive

Job = Callable[[], None]
Copy = Callable[[torch.Tensor, torch.Tensor], object]


def load_shard(
    destination: torch.Tensor,
    source: torch.Tensor,
    spec: TensorSpec,
    shard: Shard,
    copy: Copy = torch.Tensor.copy_,
    row_copies: int = 1,
) -> None:
    """Write all of `destination`. `source` is only ever viewed, so nothing padded is built."""
    assert spec.split is not None
    part = source.narrow(spec.split.axis, shard.start, shard.length)
    destination, part = _comparable(destination, part)
    if row_copies > 1:
        part = part.repeat_interleave(row_copies, dim=0)
    for axis, (room, size) in enumerate(zip(destination.shape, part.shape, strict=True)):
        if room != size:
            destination.narrow(axis, size, room - size).fill_(_padding(destination, spec))
            destination = destination.narrow(axis, 0, size)
    if shard.length:
        copy(destination, part)


def _comparable(destination: torch.Tensor, part: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Packed values and exponents move as bytes: `copy_` would convert them by value."""
    if destination.element_size() > 1:
        return destination, part
    return destination.view(torch.uint8), part.view(torch.uint8)


def _padding(destination: torch.Tensor, spec: TensorSpec) -> int:
    """Zero weights make padding inert, so the rest only has to stay finite.

    E8M0 scales get byte 0, the smallest, because Humming keeps only 11 binades below a matrix's
    largest scale. Float scales get 1, as in vLLM's own padding. Sinks get 0, not -inf: a padded
    head's output is multiplied by zeros, and must not be 0/0 in a row that has no keys.
    """
    return int(destination.is_floating_point() and spec.is_scale)


@contextmanager
def copy_pool(device: torch.device) -> Iterator[Callable[[Job], None]]:
    """Yields the function that takes a job. When the block ends, all have run on the device.

    The jobs run on a few threads, while the caller reads on. Most of a copy's time goes into page
    faults on the mapped file and into moving bytes, and torch releases the GIL for both.
    """
    waiting: deque[Future[None]] = deque()
    on_gpu = device.type == "cuda"

    def synchronize() -> None:
        # The threads use the default stream, and vLLM fills and reads its parameters on another.
        if on_gpu:
            torch.cuda.synchronize(device)

    def submit(job: Job) -> None:
        waiting.append(pool.submit(job))
        if len(waiting) > _MOST_WAITING:
            waiting.popleft().result()

    synchronize()
    threads = min(_MOST_THREADS, len(os.sched_getaffinity(0)))
    start = (lambda: torch.cuda.set_device(device)) if on_gpu else None
    with ThreadPoolExecutor(threads, "ds4-load", start) as pool:
        yield submit
        for job in waiting:
            job.result()
    synchronize()

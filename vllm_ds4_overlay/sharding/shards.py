"""Splits one dimension over ranks, in logical elements."""

from collections.abc import Container
from dataclasses import dataclass
from functools import cache, lru_cache

from vllm_ds4_overlay.base.units import ceil_div


@dataclass(frozen=True)
class Shard:
    """A rank holds `[start, stop)` of `total`, at the front of `allocated`; the rest is padding."""

    start: int
    length: int
    allocated: int
    total: int

    @property
    def stop(self) -> int:
        return self.start + self.length


@lru_cache(maxsize=4096)
def split_blocks(
    total: int, block: int, ranks: int, rotation: int | None = None, loads: tuple[float, ...] = ()
) -> tuple[Shard, ...]:
    """Gives every rank the same number of whole blocks, and then places the spare ones.

    Without a rotation, every rank is widened by one block and the tail is padding. With one, the
    spare blocks go to the ranks that hold the least after the rotations before it. `loads` says how
    many blocks' worth of other weights each rank gains in every rotation.
    """
    each, spare = divmod(ceil_div(total, block), ranks)
    if rotation is None:
        widened: Container[int] = range(ranks if spare else 0)
    else:
        widened = _emptiest(spare, loads or (0,) * ranks, rotation)
    shards, start = [], 0
    for rank in range(ranks):
        width = (each + (rank in widened)) * block
        length = min(width, total - start)
        # Kernels cannot take an empty matrix, so a rank left with nothing gets a block of zeros.
        shards.append(Shard(start, length, max(width, block), total))
        start += length
    return tuple(shards)


@cache
def _emptiest(spare: int, loads: tuple[float, ...], rotation: int) -> list[int]:
    """With equal loads, this goes round-robin."""
    held = [0.0] * len(loads)
    for _ in range(rotation + 1):
        held = [before + load for before, load in zip(held, loads, strict=True)]
        chosen = sorted(range(len(held)), key=held.__getitem__)[:spare]
        for rank in chosen:
            held[rank] += 1
    return chosen

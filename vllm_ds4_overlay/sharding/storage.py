"""Storage formats, and the units that turn logical elements into a stored tensor's indices."""

from dataclasses import dataclass
from enum import StrEnum

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.units import ceil_div
from vllm_ds4_overlay.sharding.shards import Shard


class Format(StrEnum):
    """How a matrix is stored."""

    PLAIN = "plain"  # one float per element
    FP8 = "fp8"  # one byte per element, one scale per square block
    MXFP4 = "mxfp4"  # two elements per byte, one E8M0 scale per 32 columns
    NVFP4 = "nvfp4"  # two elements per byte, one FP8 scale per 16 columns, and one per matrix


@dataclass(frozen=True)
class StorageUnit:
    """One stored entry stands for `elements` logical ones along an axis."""

    name: str
    elements: int

    def count(self, elements: int) -> int:
        return ceil_div(elements, self.elements)

    def stored(self, shard: Shard) -> Shard:
        # Only the dimension's own end may fall inside a unit: no other rank shares that one.
        cuts = [edge for edge in (shard.start, shard.stop) if edge != shard.total]
        if any(cut % self.elements for cut in (*cuts, shard.allocated)):
            raise BadInputError(
                f"elements {shard.start} to {shard.stop} in a width of {shard.allocated} "
                f"would split a {self.name} of {self.elements}"
            )
        start = self.count(shard.start)
        return Shard(
            start,
            self.count(shard.stop) - start,
            self.count(shard.allocated),
            self.count(shard.total),
        )


ELEMENT = StorageUnit("element", 1)
FP4_BYTE = StorageUnit("packed FP4 byte", 2)
SCALE_GROUP = StorageUnit("scale group", 32)
NVFP4_SCALE_GROUP = StorageUnit("scale group", 16)
MXFP8_BLOCK = 32  # vLLM runs FP8 blocks of this size as MXFP8, and not on DeepGEMM


def fp8_block(size: int) -> StorageUnit:
    return StorageUnit("FP8 block", size)

"""Describes a checkpoint tensor: its shape, how it is split, and the parameter that it fills."""

import math
from dataclasses import dataclass

from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.sharding.plan import ShardPlan
from vllm_ds4_overlay.sharding.shards import Shard
from vllm_ds4_overlay.sharding.storage import ELEMENT, StorageUnit

DTYPE_BYTES = {"I8": 1, "U8": 1, "F8_E4M3": 1, "F8_E8M0": 1, "BF16": 2, "F32": 4, "I64": 8}


@dataclass(frozen=True)
class Split:
    """How a tensor is divided, and where in vLLM's model a rank's part goes."""

    dim: str
    axis: int
    parameter: str  # its path in the decoder layer; in the language model if there is no layer
    half: int | None = None  # of a parameter that stacks two matrices
    unit: StorageUnit = ELEMENT
    front: bool = False  # the parameter is longer, and its tail stays as vLLM made it


@dataclass(frozen=True)
class TensorSpec:
    name: str  # with * for the number of a routed expert
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]  # as stored
    split: Split | None = None
    layer: int | None = None
    experts: int = 0  # how many routed experts have such a tensor
    needs_heads: bool = False  # a headless rank does without it
    row_copies: int = 1  # how many rows of the parameter each stored row fills

    @property
    def is_scale(self) -> bool:
        """Of FP8 blocks or of MXFP4 groups. NVFP4's scales have names of their own."""
        return self.name.endswith(".scale")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPE_BYTES[self.dtype]

    def name_for(self, expert: int | None) -> str:
        return self.name.replace("*", str(expert))

    def names(self) -> list[str]:
        return [self.name_for(expert) for expert in range(self.experts or 1)]

    def stored_shard(self, plan: ShardPlan, rank: int) -> Shard | None:
        """A rank's part along `split.axis` in stored entries; None if it holds all of it."""
        if self.split is None or not plan.splits(self.split.dim):
            return None
        shard = self.split.unit.stored(plan.shard(self.split.dim, rank, self.layer or 0))
        if shard.total != self.shape[self.split.axis]:
            raise Ds4Error(f"{self.name} {list(self.shape)} does not span the {self.split.dim}")
        return shard

    def allocated_shape(self, plan: ShardPlan, rank: int) -> tuple[int, ...]:
        shape = list(self.shape)
        if self.split and (shard := self.stored_shard(plan, rank)):
            shape[self.split.axis] = shard.allocated
        return tuple(shape)

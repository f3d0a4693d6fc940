"""Bytes of weights on a rank: each tensor once, in checkpoint dtypes, padding included."""

from collections.abc import Iterable

from vllm_ds4_overlay.plan.shard_plan import ShardPlan
from vllm_ds4_overlay.plan.shards import deal
from vllm_ds4_overlay.plan.tensors import TensorSpec


def weight_bytes(plan: ShardPlan, specs: Iterable[TensorSpec], rank: int) -> int:
    experts = plan.geometry.experts
    if plan.parallel.expert_parallel:
        experts = deal(experts, 1, plan.parallel.ranks, turn=0)[rank].length
    return sum(
        spec.allocated_bytes(plan, rank) * (experts if spec.experts else 1) for spec in specs
    )

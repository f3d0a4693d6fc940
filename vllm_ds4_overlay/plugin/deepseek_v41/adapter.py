"""Builds vLLM's DeepSeek V4.1 classes to the plan."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.models.deepseek_v41.model import ENGRAM_OUTPUT, DeepseekV41
from vllm_ds4_overlay.plugin.deepseek.adapter import EXPERT_HOOKS, DeepseekAdapter
from vllm_ds4_overlay.plugin.hooks import Hooks
from vllm_ds4_overlay.sharding.plan import ShardPlan
from vllm_ds4_overlay.sharding.shards import split_blocks

if TYPE_CHECKING:
    from torch.nn import Module
    from vllm.config import ModelConfig, VllmConfig

    from vllm_ds4_overlay.plugin.builder import Builder

_ENGRAM = "vllm.models.deepseek_v41.common.engram"
_HOOKS = Hooks()


@_HOOKS.wrap(
    f"{_ENGRAM}:ColumnParallelLinear",
    reason="it divides the rows of Engram's projection, which three ranks cannot share",
    until="vLLM replicates that projection where it does not divide",
)
def _engram_projection(
    builder: Builder, original: Callable[..., Module], *args: object, **kwargs: object
) -> Module:
    return original(*args, **kwargs | {"disable_tp": not builder.plan.splits(ENGRAM_OUTPUT)})


@_HOOKS.wrap(
    f"{_ENGRAM}:ParallelEngramEmbedding._get_shard_info",
    reason="it refuses seven ranks, of which the last would hold no hash head",
    until="vLLM lets a rank hold none of Engram's table",
)
def _hash_head_holders(
    _builder: Builder, original: Callable[..., tuple[int, int]], table: Any
) -> tuple[int, int]:
    """A rank past the last holder gets an empty table, and vLLM's lookup writes zeros for it."""
    ranks, rank = original(table)
    return sum(shard.length > 0 for shard in split_blocks(table.n_hash_cols, 1, ranks)), rank


class DeepseekV41Adapter(DeepseekAdapter):
    ARCHITECTURE = DeepseekV41
    # The target is itself the vision wrapper, and builds its language model without the registry.
    TARGET_CLASS = "DeepseekV41ForCausalLM"
    DRAFT_CLASSES: ClassVar = {"DSparkV41DraftModel": Draft.DSPARK}
    PARSER_MODULE = "vllm_ds4_overlay.plugin.deepseek_v41.parsers"
    PACKAGE = "vllm.models.deepseek_v41.nvidia."
    BUILD_HOOKS = (*EXPERT_HOOKS, *_HOOKS)

    def finish(self, module: Module, vllm_config: VllmConfig, plan: ShardPlan | None) -> None:
        """The indexer stays whole: its later layers read the candidates of an earlier one."""

    def scales_are_exponents(self, model_config: ModelConfig) -> bool | None:
        """A table's scales are exponents beside any experts, so none may become FP32."""
        return super().scales_are_exponents(model_config) or None

    def uses_sequence_parallel(self, vllm_config: VllmConfig) -> bool:
        """That takes expert parallelism, which is refused."""
        return False

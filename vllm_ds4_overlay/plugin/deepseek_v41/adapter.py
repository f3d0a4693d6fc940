"""Builds vLLM's DeepSeek V4.1 classes to the plan. They share V4's experts, and its hooks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, cast

from torch.nn import Module

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.models.base import Config, Model
from vllm_ds4_overlay.models.deepseek_v41.model import DeepseekV41
from vllm_ds4_overlay.models.deepseek_v41.tensors import ENGRAM_OUTPUT
from vllm_ds4_overlay.plugin.deepseek_v4.adapter import DeepseekV4Adapter
from vllm_ds4_overlay.plugin.hooks import Hook, uses
from vllm_ds4_overlay.sharding.plan import ShardPlan
from vllm_ds4_overlay.sharding.shards import split_blocks

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

    from vllm_ds4_overlay.plugin.building import Builder

_ENGRAM = "vllm.models.deepseek_v41.common.engram"
_EXPERT_TARGETS = (":DeepseekV4MLP.__init__", ":FusedMoEFactory")


def _engram_projection(
    builder: Builder, original: Callable[..., Module], *args: object, **kwargs: object
) -> Module:
    return original(*args, **kwargs | {"disable_tp": not builder.plan.splits(ENGRAM_OUTPUT)})


def _hash_head_holders(
    _builder: Builder, original: Callable[..., tuple[int, int]], table: Any
) -> tuple[int, int]:
    """A rank past the last holder gets an empty table, and vLLM's lookup writes zeros for it."""
    ranks, rank = original(table)
    return sum(shard.length > 0 for shard in split_blocks(table.n_hash_cols, 1, ranks)), rank


class DeepseekV41Adapter(DeepseekV4Adapter):
    ARCHITECTURE = DeepseekV41
    TARGET_CLASS, WRAPPER_CLASS = "DeepseekV41ForCausalLM", None
    DRAFT_CLASSES: ClassVar = {"DSparkV41DraftModel": Draft.DSPARK}
    PARSER_MODULE = "vllm_ds4_overlay.plugin.deepseek_v41.parsers"
    PACKAGE = "vllm.models.deepseek_v41.nvidia."
    PARSER_DEPENDENCIES = DeepseekV4Adapter.PARSER_DEPENDENCIES + uses("""
        vllm.parser.deepseek_v41:DeepSeekV41Parser.parser_config thinking=
        vllm.tool_parsers.deepseekv41_engine_tool_parser:DeepSeekV41EngineToolParser
            _parser_engine_cls
    """)
    BUILD_DEPENDENCIES = uses(f"""
        vllm.models.deepseek_v41.nvidia.model:DeepseekV4DecoderLayer attn
        vllm.models.deepseek_v41.attention:DeepseekV4Attention prefix compress_ratio rotary_emb
        vllm.model_executor.layers.rotary_embedding:RotaryEmbedding cos_sin_cache
        {_ENGRAM}:ParallelEngramEmbedding n_hash_cols
    """)
    BUILD_HOOKS: Sequence[Hook] = (  # type: ignore[assignment, misc]
        *(hook for hook in DeepseekV4Adapter.BUILD_HOOKS if hook.target.endswith(_EXPERT_TARGETS)),
        Hook(
            f"{_ENGRAM}:ColumnParallelLinear",
            ("disable_tp",),
            wrapper=_engram_projection,
            reason="it divides the rows of Engram's projection, which three ranks cannot share",
            until="vLLM replicates that projection where it does not divide",
        ),
        Hook(
            f"{_ENGRAM}:ParallelEngramEmbedding._get_shard_info",
            wrapper=_hash_head_holders,
            reason="it refuses seven ranks, of which the last would hold no hash head",
            until="vLLM lets a rank hold none of Engram's table",
        ),
    )
    ANY_SIZE_HOOKS = ()  # type: ignore[assignment]
    ANY_SIZE_DEPENDENCIES = ()

    def any_size_hooks(self, config: Config, is_draft: bool) -> Sequence[Hook]:
        return ()

    def finish(self, module: Module, vllm_config: VllmConfig, plan: ShardPlan | None) -> None:
        """The indexer stays whole: its later layers read the candidates of an earlier one."""

    def scales_are_exponents(self, model_config: ModelConfig) -> bool | None:
        """A table's scales are exponents beside any experts, so none may become FP32."""
        return super().scales_are_exponents(model_config) or None

    def uses_sequence_parallel(self, vllm_config: VllmConfig) -> bool:
        """That takes expert parallelism, which is refused."""
        return False

    def decoder_layers(self, module: Module) -> dict[int, Module]:
        from vllm.model_executor.models.utils import extract_layer_index
        from vllm.models.deepseek_v41.nvidia.model import DeepseekV4DecoderLayer

        layers = (layer for layer in module.modules() if isinstance(layer, DeepseekV4DecoderLayer))
        return {extract_layer_index(layer.attn.prefix): layer for layer in layers}

    def check_draft(
        self, layers: Mapping[int, Module], model: Model, vllm_config: VllmConfig
    ) -> None:
        super().check_draft({n: _as_v4(layer) for n, layer in layers.items()}, model, vllm_config)


def _as_v4(layer: Any) -> Module:
    """V4 counts an uncompressed layer as ratio 1. V4.1's own ratio 1 shows in its scaled RoPE."""
    ratio, rope = layer.attn.compress_ratio or 1, layer.attn.rotary_emb
    return cast(
        Module, SimpleNamespace(attn=SimpleNamespace(compress_ratio=ratio, rotary_emb=rope))
    )

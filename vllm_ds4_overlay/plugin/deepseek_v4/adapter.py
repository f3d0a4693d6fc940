"""Builds vLLM's DeepSeek V4 classes to the plan, and splits their indexer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar, cast

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.models.base import Config
from vllm_ds4_overlay.models.deepseek_v4.config import keeps_mxfp4_draft
from vllm_ds4_overlay.models.deepseek_v4.model import DeepseekV4
from vllm_ds4_overlay.plugin.deepseek.adapter import (
    EXPERT_HOOKS,
    UNTIL_PLANNED,
    V4_MODEL,
    DeepseekAdapter,
)
from vllm_ds4_overlay.plugin.deepseek_v4 import ampere
from vllm_ds4_overlay.plugin.hooks import Hook, Hooks, apply_all
from vllm_ds4_overlay.sharding.plan import ShardPlan

if TYPE_CHECKING:
    from torch.nn import Module
    from vllm.config import VllmConfig
    from vllm.models.deepseek_v4.nvidia.model import DeepseekV4DecoderLayer
    from vllm.v1.attention.backend import CommonAttentionMetadata
    from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerMetadata

    from vllm_ds4_overlay.plugin.builder import Builder

_LAYER_HOOKS = Hooks(until=UNTIL_PLANNED)
_DRAFT_HOOKS = Hooks(until="vLLM takes the format of a draft's experts from the checkpoint")
_SPLIT_HOOKS = Hooks(until="vLLM splits the rows of V4's indexer, as it does for V4.1")


@_LAYER_HOOKS.wrap(
    f"{V4_MODEL}:DeepseekV4DecoderLayer.__init__",
    reason="it gives attention weights to a rank whose heads are all padding",
)
def _decoder_layer(
    builder: Builder,
    original: Callable[..., None],
    layer: DeepseekV4DecoderLayer,
    *args: object,
    **kwargs: object,
) -> None:
    from vllm_ds4_overlay.plugin.deepseek_v4 import attention_free

    original(layer, *args, **kwargs)  # Its experts settle the layout, and so who has no heads.
    if builder.plan.attention_free[builder.rank]:
        attention_free.drop_attention(layer.attn, builder.is_draft)
    elif any(builder.plan.attention_free):
        attention_free.tune_alone(layer.attn)


@_SPLIT_HOOKS.wrap(
    "vllm.v1.attention.backends.mla.indexer:DeepseekV32IndexerMetadataBuilder.build",
    reason="splitting the indexer's prefill over the ranks needs each request's length on the host",
)
def _indexer_metadata(
    original: Callable[..., DeepseekV32IndexerMetadata],
    builder: object,
    common_prefix_len: int,
    common_attn_metadata: CommonAttentionMetadata,
    *args: object,
    **kwargs: object,
) -> DeepseekV32IndexerMetadata:
    from vllm_ds4_overlay.plugin.deepseek_v4.split_indexer import note_lengths

    metadata = original(builder, common_prefix_len, common_attn_metadata, *args, **kwargs)
    note_lengths(metadata, common_attn_metadata)
    return metadata


@_DRAFT_HOOKS.wrap(
    "vllm.models.deepseek_v4.quant_config:DeepseekV4FP8Config.moe_quant_algo",
    reason="it would build the MXFP4 draft of an NVFP4 checkpoint as NVFP4",
)
def _mxfp4_draft(_original: object, _quant_config: object) -> str:
    return ""


class DeepseekV4Adapter(DeepseekAdapter):
    ARCHITECTURE = DeepseekV4
    TARGET_CLASS, WRAPPER_CLASS = "DeepseekV4ForCausalLM", "DeepseekV4ForConditionalGeneration"
    DRAFT_CLASSES: ClassVar = {"DeepSeekV4MTPModel": Draft.MTP, "DSparkDraftModel": Draft.DSPARK}
    PARSER_MODULE = "vllm_ds4_overlay.plugin.deepseek_v4.parsers"
    PACKAGE = "vllm.models.deepseek_v4.nvidia."
    BUILD_HOOKS = (*_LAYER_HOOKS, *EXPERT_HOOKS)
    ANY_SIZE_HOOKS = (*_DRAFT_HOOKS, *_SPLIT_HOOKS, *ampere.CONSTRUCTION_HOOKS, *ampere.HOOKS)

    def any_size_hooks(self, config: Config, is_draft: bool) -> Sequence[Hook]:
        hooks = _DRAFT_HOOKS if is_draft and keeps_mxfp4_draft(config) else []
        return [*hooks, *ampere.CONSTRUCTION_HOOKS] if ampere.is_chosen() else hooks

    def finish(self, module: Module, vllm_config: VllmConfig, plan: ShardPlan | None) -> None:
        if ampere.is_chosen():
            from vllm_ds4_overlay.plugin.deepseek_v4.ampere.self_test import check_kernels

            apply_all(ampere.HOOKS)
            layer = next(iter(self.decoder_layers(module).values()))
            check_kernels(cast("DeepseekV4DecoderLayer", layer), vllm_config)
        self._split_indexer(module, vllm_config, plan)

    def _split_indexer(
        self, module: Module, vllm_config: VllmConfig, plan: ShardPlan | None
    ) -> None:
        from vllm import envs
        from vllm.distributed import get_tp_group

        from vllm_ds4_overlay.transport.bootstrap import GlooGroup

        group, parallel = get_tp_group(), vllm_config.parallel_config
        wanted = Variable.SPLIT_INDEXER.switch()
        Variable.SPLIT_INDEXER.check_same(GlooGroup(group.cpu_group).gather(wanted))
        # Context parallelism splits the rows itself, and micro-batches gather from two threads.
        is_barred = parallel.prefill_context_parallel_size > 1 or parallel.use_ubatching
        if group.world_size == 1 or is_barred or envs.VLLM_DISABLE_PYNCCL:
            return
        if wanted or (wanted is None and plan):
            apply_all(_SPLIT_HOOKS)
            from vllm_ds4_overlay.plugin.deepseek_v4.split_indexer import share_work

            scorers = [not (plan and plan.attention_free[rank]) for rank in range(group.world_size)]
            for layer in self.decoder_layers(module).values():
                attention = cast("DeepseekV4DecoderLayer", layer).attn
                if attention.indexer is not None:
                    share_work(attention, attention.indexer.indexer_op, scorers)

    def uses_sequence_parallel(self, vllm_config: VllmConfig) -> bool:
        from vllm.models.deepseek_v4.nvidia.model import _use_sequence_parallel

        return _use_sequence_parallel(vllm_config)

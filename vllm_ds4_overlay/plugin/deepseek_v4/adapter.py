"""Builds vLLM's DeepSeek V4 classes to the plan, and finds their layers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, cast

from torch.nn import Module

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.models.base import Config, Model
from vllm_ds4_overlay.models.deepseek_v4.config import keeps_mxfp4_draft
from vllm_ds4_overlay.models.deepseek_v4.model import DeepseekV4
from vllm_ds4_overlay.models.deepseek_v4.tensors import GROUPS
from vllm_ds4_overlay.plugin.adapter import Adapter
from vllm_ds4_overlay.plugin.deepseek_v4 import ampere
from vllm_ds4_overlay.plugin.deepseek_v4.draft_check import check_built_draft
from vllm_ds4_overlay.plugin.hooks import Hook, apply_all, require, uses
from vllm_ds4_overlay.sharding.plan import HEADS, SHARED, ShardPlan
from vllm_ds4_overlay.transport.bootstrap import GlooGroup

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig
    from vllm.models.deepseek_v4.nvidia.model import DeepseekV4DecoderLayer
    from vllm.v1.attention.backend import CommonAttentionMetadata
    from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerMetadata

    from vllm_ds4_overlay.plugin.building import Builder

_MODEL = "vllm.models.deepseek_v4.nvidia.model"
_UNTIL = "vLLM's V4 layers take their sizes from a plan that a plugin can supply"


def _shared_expert(
    builder: Builder, original: Callable[..., None], layer: Module, **arguments: object
) -> None:
    original(layer, **arguments | {"intermediate_size": builder.plan.virtual(SHARED)})


def _routed_experts(
    builder: Builder, original: Callable[..., Module], **arguments: object
) -> Module:
    return original(**arguments | builder.expert_arguments())


def _decoder_layer(
    builder: Builder,
    original: Callable[..., None],
    layer: DeepseekV4DecoderLayer,
    *args: object,
    **kwargs: object,
) -> None:
    from vllm_ds4_overlay.plugin.deepseek_v4 import attention_free

    original(layer, *args, **kwargs)  # Its experts settle the layout, and so who is headless.
    if builder.plan.attention_free[builder.rank]:
        attention_free.drop_attention(layer.attn, builder.is_draft)
    elif any(builder.plan.attention_free):
        attention_free.tune_alone(layer.attn)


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


_SPLIT_DEPENDENCIES = uses("""
    vllm.compilation.breakable_cudagraph:eager_break_during_capture
    vllm.distributed:GroupCoordinator all_gatherv
    vllm.forward_context:get_forward_context
    vllm.forward_context:ForwardContext attn_metadata
    vllm.models.deepseek_v4.attention:DeepseekV4Attention indexer
    vllm.models.deepseek_v4.attention:DeepseekV4Indexer indexer_op
    vllm.model_executor.layers.sparse_attn_indexer:SparseAttnIndexer forward k_cache
        compress_ratio topk_tokens topk_indices_buffer
    vllm.v1.attention.backend:CommonAttentionMetadata seq_lens_cpu_upper_bound
        query_start_loc_cpu
    vllm.v1.attention.backends.mla.indexer:DeepseekV32IndexerMetadata num_prefills num_decodes
        num_decode_tokens prefill
    vllm.v1.attention.backends.mla.indexer:DeepseekV32IndexerPrefillMetadata chunks
    vllm.v1.attention.backends.mla.indexer:DeepseekV32IndexerPrefillChunkMetadata token_start
        token_end cu_seqlen_ks cu_seqlen_ke skip_kv_gather req_start
""")
_MXFP4_DRAFT = Hook(
    "vllm.models.deepseek_v4.quant_config:DeepseekV4FP8Config.moe_quant_algo",
    wrapper=lambda _original, _quant_config: "",
    reason="it would build the MXFP4 draft of an NVFP4 checkpoint as NVFP4",
    until="vLLM takes the format of a draft's experts from the checkpoint",
)
_INDEXER_METADATA = Hook(
    "vllm.v1.attention.backends.mla.indexer:DeepseekV32IndexerMetadataBuilder.build",
    ("common_prefix_len", "common_attn_metadata"),
    wrapper=_indexer_metadata,
    reason="splitting the indexer's prefill over the ranks needs each request's length on the host",
    until="vLLM splits the rows of V4's indexer, as it does for V4.1",
)


class DeepseekV4Adapter(Adapter):
    ARCHITECTURE = DeepseekV4
    TARGET_CLASS, WRAPPER_CLASS = "DeepseekV4ForCausalLM", "DeepseekV4ForConditionalGeneration"
    DRAFT_CLASSES: ClassVar = {"DeepSeekV4MTPModel": Draft.MTP, "DSparkDraftModel": Draft.DSPARK}
    PADDED_KEYS: ClassVar = {"num_attention_heads": HEADS, "o_groups": GROUPS}
    PARSER_MODULE = "vllm_ds4_overlay.plugin.deepseek_v4.parsers"
    PACKAGE = "vllm.models.deepseek_v4.nvidia."
    SHARED_PARAMETERS = ("embed_tokens.weight", "lm_head.weight", "shared_head.head.weight")
    PARSER_DEPENDENCIES = uses("""
        vllm.parser.deepseek_v4:DeepSeekV4Parser.parser_config thinking=
        vllm.parser.engine.parser_engine_config:ParserEngineConfig transitions
        vllm.parser.engine.parser_engine_config:ParserState.CONTENT
        vllm.parser.engine.registered_adapters:DeepSeekV4ParserReasoningAdapter _parser_engine_cls
            vocab reasoning_start_str reasoning_end_str extract_content_ids is_reasoning_end
        vllm.tokenizers.deepseek_v4_encoding:ASSISTANT_SP_TOKEN
        vllm.tool_parsers.deepseekv4_engine_tool_parser:DeepSeekV4EngineToolParser
            _parser_engine_cls
    """)
    BUILD_DEPENDENCIES = uses("""
        vllm.distributed:tensor_model_parallel_all_reduce
        vllm.model_executor.layers.linear:LinearBase
        vllm.models.deepseek_v4.attention:DeepseekV4Attention attn_sink wq_b wo_a wo_b
        vllm.models.deepseek_v4.nvidia.model:_use_sequence_parallel vllm_config=
        vllm.models.deepseek_v4.nvidia.model:DeepseekV4DecoderLayer attn ffn
        vllm.models.deepseek_v4.nvidia.model:DeepseekV4MoE experts use_native_mega_moe
            physical_expert_start physical_expert_end n_physical_experts n_logical_experts
        vllm.models.deepseek_v4.attention:DeepseekV4Attention prefix compress_ratio rotary_emb
        vllm.model_executor.layers.rotary_embedding:RotaryEmbedding cos_sin_cache
        vllm.model_executor.layers.fused_moe.runner.moe_runner:MoERunner routed_experts
        vllm.model_executor.layers.fused_moe:RoutedExperts expert_map_manager
        vllm.model_executor.layers.fused_moe.expert_map_manager:ExpertMapManager.map_global_to_local
    """)
    BUILD_HOOKS = (
        Hook(
            f"{_MODEL}:DeepseekV4DecoderLayer.__init__",
            wrapper=_decoder_layer,
            reason="it gives attention weights to a rank whose heads are all padding",
            until=_UNTIL,
        ),
        Hook(
            f"{_MODEL}:DeepseekV4MLP.__init__",
            ("intermediate_size",),
            wrapper=_shared_expert,
            reason="it pads the shared expert only when that is whole FP8 blocks",
            until=_UNTIL,
        ),
        Hook(
            f"{_MODEL}:FusedMoEFactory",
            ("intermediate_size", "routed_experts_cls", "routed_experts_args"),
            wrapper=_routed_experts,
            reason="it divides the expert width evenly",
            until=_UNTIL,
        ),
    )
    ANY_SIZE_HOOKS = (
        _MXFP4_DRAFT,
        _INDEXER_METADATA,
        *ampere.CONSTRUCTION_HOOKS,
        ampere.FIRST_MIXING,
    )
    ANY_SIZE_DEPENDENCIES = (*_SPLIT_DEPENDENCIES, *ampere.DEPENDENCIES)

    def any_size_hooks(self, config: Config, is_draft: bool) -> Sequence[Hook]:
        hooks = [_MXFP4_DRAFT] if is_draft and keeps_mxfp4_draft(config) else []
        return [*hooks, *ampere.CONSTRUCTION_HOOKS] if ampere.is_chosen() else hooks

    def finish(self, module: Module, vllm_config: VllmConfig, plan: ShardPlan | None) -> None:
        if ampere.is_chosen():
            from vllm_ds4_overlay.plugin.deepseek_v4.ampere.self_test import check_kernels

            apply_all([ampere.FIRST_MIXING])
            layer = next(iter(self.decoder_layers(module).values()))
            check_kernels(cast("DeepseekV4DecoderLayer", layer), vllm_config)
        self._split_indexer(module, vllm_config, plan)

    def _split_indexer(
        self, module: Module, vllm_config: VllmConfig, plan: ShardPlan | None
    ) -> None:
        from vllm import envs
        from vllm.distributed import get_tp_group

        group, parallel = get_tp_group(), vllm_config.parallel_config
        wanted = Variable.SPLIT_INDEXER.switch()
        Variable.SPLIT_INDEXER.check_same(GlooGroup(group.cpu_group).gather(wanted))
        # Context parallelism splits the rows itself, and micro-batches gather from two threads.
        is_barred = parallel.prefill_context_parallel_size > 1 or parallel.use_ubatching
        if group.world_size == 1 or is_barred or envs.VLLM_DISABLE_PYNCCL:
            return
        if wanted or (wanted is None and plan):
            require(_SPLIT_DEPENDENCIES)
            apply_all([_INDEXER_METADATA])
            from vllm_ds4_overlay.plugin.deepseek_v4.split_indexer import share_work

            scorers = [not (plan and plan.attention_free[rank]) for rank in range(group.world_size)]
            for layer in self.decoder_layers(module).values():
                attention = cast("DeepseekV4DecoderLayer", layer).attn
                if attention.indexer is not None:
                    share_work(attention, attention.indexer.indexer_op, scorers)

    def scales_are_exponents(self, model_config: ModelConfig) -> bool | None:
        if model_config.quantization != "deepseek_v4_fp8":
            return None
        return getattr(model_config.hf_config, "expert_dtype", "fp4") == "fp4"

    def uses_sequence_parallel(self, vllm_config: VllmConfig) -> bool:
        from vllm.models.deepseek_v4.nvidia.model import _use_sequence_parallel

        return _use_sequence_parallel(vllm_config)

    def decoder_layers(self, module: Module) -> dict[int, Module]:
        from vllm.model_executor.models.utils import extract_layer_index
        from vllm.models.deepseek_v4.nvidia.model import DeepseekV4DecoderLayer

        return {
            extract_layer_index(layer.attn.prefix): layer
            for layer in module.modules()
            if isinstance(layer, DeepseekV4DecoderLayer)
        }

    def local_experts(self, layer: Module) -> Iterable[int]:
        moe = cast("DeepseekV4DecoderLayer", layer).ffn
        if moe.use_native_mega_moe:
            slots: Iterable[int] = range(moe.physical_expert_start, moe.physical_expert_end)
        else:
            local = moe.experts.routed_experts.expert_map_manager.map_global_to_local
            slots = (slot for slot in range(moe.n_physical_experts) if local(slot) >= 0)
        return [slot % moe.n_logical_experts for slot in slots]  # spare slots repeat from expert 0

    def check_draft(
        self, layers: Mapping[int, Module], model: Model, vllm_config: VllmConfig
    ) -> None:
        theta = vllm_config.model_config.hf_config.rope_theta
        check_built_draft(cast("Mapping[int, DeepseekV4DecoderLayer]", layers), model, theta)

"""DeepSeek V4 on Ampere and Ada, which have neither FlashMLA nor DeepGEMM.

vLLM's A100 port of V4.1 supplies the attention and the indexer, and `compress.py` the one kernel
that it lacks. This module only decides and declares, so every launch may import it.
"""

import os
from collections.abc import Callable

from torch import Tensor

from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.hardware.backends import takes_ampere_path
from vllm_ds4_overlay.plugin.hooks import Hook, require, uses

PORT = "vllm.models.deepseek_v41.nvidia.specialized_decode.ampere"
_ATTENTION = "vllm.models.deepseek_v4.attention"
_MHC = "vllm.model_executor.kernels.mhc.tilelang"
DEPENDENCIES = uses(f"""
    {PORT}.sparse_mla:sparse_mla v4_records=
    {PORT}.quantize:indexer_q_rope_quant weights_scale=
    {PORT}.mqa_logits: mqa_logits paged_mqa_logits
    {PORT}.topk:decode_topk
    {PORT}.indexer:_reserve_profile_memory total_seq_lens=
    {PORT}.indexer:_prefill_topk candidate_blocks= topk_backend=
    {PORT}.indexer:_decode_rows_topk topk_out= start= end= num_requests=
    {PORT}.indexer_metadata:AmpereIndexerMetadataBuilder build get_cudagraph_support
    vllm.v1.attention.backend:AttentionCGSupport.UNIFORM_BATCH
    {PORT}.row_shard:RowShardedPrefillMetadata row_shard_sizes
    vllm._custom_ops: cp_gather_indexer_k_quant_cache top_k_per_row_prefill
    {_MHC}: mhc_pre_tilelang mhc_pre_broadcast_tilelang
        mhc_post_tilelang mhc_fused_post_pre_tilelang hc_head_fused_kernel_tilelang
    {_ATTENTION}:DeepseekV4Attention forward_mqa _o_proj
        _get_indexer_cls get_padded_num_q_heads backend_cls swa_backend_cls swa_cache_layer
        kv_cache scale n_local_groups o_lora_rank padded_heads n_local_heads is_bmm
    {_ATTENTION}:DeepseekV4Indexer _get_cache_cls _get_attn_cls
        _q_rope_quant softmax_scale n_head
    {_ATTENTION}:DeepseekV4IndexerCache get_attn_backend
    vllm.models.deepseek_v4.compressor:DeepseekCompressor _compress_norm_rope_store
        _static_forward_context k_cache_prefix norm rms_norm_eps
    vllm.models.deepseek_v4.compressor:CompressorMetadata block_table slot_mapping
        token_to_req_indices
    vllm.models.deepseek_v4.common.ops:compute_global_topk_indices_and_lens
    vllm.models.deepseek_v4.sparse_mla:DeepseekV4FlashMLABackend supports_compute_capability
    vllm.models.deepseek_v4.sparse_mla:DeepseekV4FlashMLAMetadata block_table block_size
        c128a_global_decode_topk_indices c128a_decode_topk_lens c128a_prefill_topk_indices
    vllm.models.deepseek_v4.nvidia.flashmla:DeepseekSparseSWAFlashMLABackend
    vllm.models.deepseek_v4.nvidia.flashmla:DeepseekSparseSWAFlashMLAMetadataBuilder
        build_tile_scheduler
    vllm.v1.attention.backends.mla.sparse_swa:DeepseekSparseSWAMetadata num_decode_tokens
        num_prefill_tokens decode_swa_indices decode_swa_lens prefill_swa_indices prefill_swa_lens
        token_to_req_indices is_valid_token
    vllm.v1.attention.backends.mla.indexer:DeepseekV4IndexerBackend
    vllm.v1.attention.backends.mla.indexer:DeepseekV32IndexerMetadata decode max_seq_len
    vllm.model_executor.layers.sparse_attn_indexer:SparseAttnIndexer head_dim max_model_len
        max_total_seq_len topk_indices_buffer k_cache topk_tokens
    vllm.model_executor.layers.linear:UnquantizedLinearMethod process_weights_after_loading
    vllm.model_executor.layers.linear:LinearBase quant_method
    vllm.config:KernelConfig enable_jit_warmup
    vllm.triton_utils: tl triton
    vllm.utils.torch_utils:set_default_torch_dtype
    vllm.models.deepseek_v4.nvidia.model:DeepseekV4DecoderLayer hc_attn_fn
""")


def is_chosen() -> bool:
    """It asks the first GPU, as vLLM does. The start refuses a rank whose chip is unlike it."""
    from vllm.platforms import current_platform

    is_nvidia = current_platform.is_cuda() or Variable.SIM.text()
    if not (chip := current_platform.get_device_capability() if is_nvidia else None):
        return False
    return takes_ampere_path((chip.major, chip.minor), os.environ)


def _attention_class(_original: object, _vllm_config: object) -> type:
    require(DEPENDENCIES)
    from vllm_ds4_overlay.plugin.deepseek_v4.ampere.attention import AmpereAttention

    return AmpereAttention


def _compressor(_original: object, *args: object, **kwargs: object) -> object:
    from vllm_ds4_overlay.plugin.deepseek_v4.ampere.compress import AmpereCompressor

    return AmpereCompressor(*args, **kwargs)


def _without_deep_gemm(
    original: Callable[..., object], x: Tensor, fn: Tensor, *, hidden_size: int, **_: object
) -> object:
    """The first layer has one residual stream, where the call claims all of them."""
    return original(x, fn, hidden_size=hidden_size, hc_mult=x.shape[1] // hidden_size)


_UNTIL = "vLLM serves V4 on Ampere"
CONSTRUCTION_HOOKS = (
    Hook(
        "vllm.models.deepseek_v4.nvidia.model:_select_dsv4_attn_cls",
        wrapper=_attention_class,
        reason="on Ampere and Ada it picks FlashMLA, which is not built for them",
        until=_UNTIL,
    ),
    Hook(
        f"{_ATTENTION}:DeepseekCompressor",
        wrapper=_compressor,
        reason="its kernels convert to FP8 and FP4 with instructions that Ampere lacks",
        until=_UNTIL,
    ),
    Hook(
        f"{_ATTENTION}:dsa_indexer_uses_fp4",
        wrapper=lambda _original, _vllm_config: True,
        reason="Ampere's indexer scores MXFP4 keys, which it allows only on SM100",
        until=_UNTIL,
    ),
)
FIRST_MIXING = Hook(
    f"{_MHC}:_hc_prenorm_gemm_outputs",
    ("hidden_size", "hc_mult", "use_tilelang_fallback"),
    wrapper=_without_deep_gemm,
    reason="in the first layer it calls DeepGEMM on any chip",
    until=_UNTIL,
)

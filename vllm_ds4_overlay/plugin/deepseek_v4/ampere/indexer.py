"""V4's indexer on the kernels of vLLM's A100 port, with MXFP4 queries and keys."""

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.models.deepseek_v4.attention import DeepseekV4Indexer, DeepseekV4IndexerCache
from vllm.models.deepseek_v41.nvidia.specialized_decode.ampere.indexer import (
    _decode_rows_topk,
    _prefill_topk,
    _reserve_profile_memory,
)
from vllm.models.deepseek_v41.nvidia.specialized_decode.ampere.indexer_metadata import (
    AmpereIndexerMetadataBuilder,
)
from vllm.models.deepseek_v41.nvidia.specialized_decode.ampere.quantize import indexer_q_rope_quant
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.attention.backends.mla.indexer import (
    DeepseekV4IndexerBackend,
    DeepseekV32IndexerMetadata,
)

from vllm_ds4_overlay.plugin.deepseek_v4.split_indexer import note_lengths

# V4.1's candidate blocks, which V4 lacks, and the choice of top-k kernel.
_ONE_LEVEL = (None, 0, False, "auto")


class _IndexerMetadataBuilder(AmpereIndexerMetadataBuilder):
    @classmethod
    def get_cudagraph_support(cls, *_config_and_spec: object) -> AttentionCGSupport:
        """A full graph fixes which rows are decoded, so it cannot serve a batch with a prefill."""
        return AttentionCGSupport.UNIFORM_BATCH

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> DeepseekV32IndexerMetadata:
        """The port's own split of the rows gives way to ours, which knows of headless ranks."""
        metadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        if metadata.prefill:
            metadata.prefill.row_shard_sizes = None
        note_lengths(metadata, common_attn_metadata)
        return metadata


class _IndexerBackend(DeepseekV4IndexerBackend):
    @staticmethod
    def get_builder_cls() -> type[_IndexerMetadataBuilder]:
        return _IndexerMetadataBuilder


class _IndexerCache(DeepseekV4IndexerCache):
    def get_attn_backend(self) -> type[_IndexerBackend]:
        return _IndexerBackend


class _Selection(SparseAttnIndexer):
    def forward(
        self, hidden: Tensor, query: tuple[Tensor, Tensor], _keys: None, weights: Tensor
    ) -> Tensor:
        """Every rank scores all decode rows. The port would gather them, once in each layer."""
        by_layer, selected = get_forward_context().attn_metadata, self.topk_indices_buffer
        if not isinstance(by_layer, dict):
            sizes = (self.head_dim, self.max_model_len, self.max_total_seq_len)
            _reserve_profile_memory(hidden.device, *sizes, selected)
            return selected
        step: DeepseekV32IndexerMetadata = by_layer[self.k_cache.prefix]
        cache, decoded, count = self.k_cache.kv_cache, step.num_decode_tokens, self.topk_tokens
        selected[decoded : len(hidden)] = -1
        if step.prefill and step.prefill.chunks:
            _prefill_topk(step, cache, *query, weights, count, selected, *_ONE_LEVEL)
        if step.decode:
            _decode_rows_topk(
                *(step.decode, cache, *(part[:decoded] for part in (*query, weights)), count),
                *(self.max_model_len, step.max_seq_len, selected[:decoded], *_ONE_LEVEL),
                start=0,
                end=decoded,
                num_requests=step.num_decodes,
            )
        return selected


class AmpereIndexer(DeepseekV4Indexer):
    def _get_cache_cls(self) -> type[_IndexerCache]:
        return _IndexerCache

    def _get_attn_cls(self) -> type[_Selection]:
        return _Selection

    def _q_rope_quant(
        self, positions: Tensor, query: Tensor, rotary_emb: torch.nn.Module, weights: Tensor
    ) -> tuple[tuple[Tensor, Tensor], Tensor]:
        rope, scale = rotary_emb.get_buffer("cos_sin_cache"), self.softmax_scale * self.n_head**-0.5
        values, scales, weights = indexer_q_rope_quant(positions, query, rope, weights, scale)
        return (values, scales), weights

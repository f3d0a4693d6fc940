"""V4's attention layer on the sparse MLA kernel of vLLM's A100 port."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.models.deepseek_v4.attention import DeepseekV4Attention
from vllm.models.deepseek_v4.common.ops import compute_global_topk_indices_and_lens
from vllm.models.deepseek_v4.nvidia.flashmla import (
    DeepseekSparseSWAFlashMLABackend,
    DeepseekSparseSWAFlashMLAMetadataBuilder,
)
from vllm.models.deepseek_v4.sparse_mla import DeepseekV4FlashMLABackend, DeepseekV4FlashMLAMetadata
from vllm.models.deepseek_v41.nvidia.specialized_decode.ampere.sparse_mla import sparse_mla
from vllm.v1.attention.backends.mla.sparse_swa import DeepseekSparseSWAMetadata

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.plugin.deepseek_v4.ampere.indexer import AmpereIndexer
from vllm_ds4_overlay.reference.numerics import dequantize_fp8


class _WindowMetadataBuilder(DeepseekSparseSWAFlashMLAMetadataBuilder):
    def build_tile_scheduler(self, num_decode_tokens: int) -> object:
        return super().build_tile_scheduler(0)  # which plans nothing for FlashMLA


class _WindowBackend(DeepseekSparseSWAFlashMLABackend):
    @staticmethod
    def get_builder_cls() -> type[_WindowMetadataBuilder]:
        return _WindowMetadataBuilder


class _CompressedBackend(DeepseekV4FlashMLABackend):
    @staticmethod
    def get_name() -> str:
        return "AMPERE_SPARSE_MLA_DSV4"

    @classmethod
    def supports_compute_capability(cls, capability: tuple[int, int]) -> bool:
        return capability[0] >= 8


class _WidenedWhenLoaded(UnquantizedLinearMethod):
    """Turns a block-FP8 weight into BF16, which is exact for scales that are powers of two."""

    def __init__(self, weight: Tensor) -> None:
        """The FP8 is loaded into its successor's memory. Freed later, it would leave a hole."""
        super().__init__()
        self._widened = weight.data
        if weight.element_size() == 1:
            self._widened = torch.empty_like(weight, dtype=torch.bfloat16)
            start = self._widened.view(weight.dtype).flatten()[: weight.numel()]
            weight.data = start.view(weight.shape)

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        stored = {name.split("_inv")[0]: value.data for name, value in layer.named_parameters()}
        if (scales := stored.get("weight_scale")) is not None:
            for name, _ in list(layer.named_parameters()):
                delattr(layer, name)
            self._widened.copy_(dequantize_fp8(stored["weight"], scales))
            layer.weight = torch.nn.Parameter(self._widened, requires_grad=False)


class AmpereAttention(DeepseekV4Attention):
    backend_cls, swa_backend_cls = _CompressedBackend, _WindowBackend

    def __init__(self, vllm_config: VllmConfig, **options: Any) -> None:
        if named := vllm_config.attention_config.backend:
            raise BadInputError(
                f"--attention-backend {named.name} is not the Ampere path's attention; drop it"
            )
        # vLLM would compile the FP8 kernels of its own layers ahead of time, which fails here.
        kernels = vllm_config.kernel_config
        warms_up, kernels.enable_jit_warmup = kernels.enable_jit_warmup, False
        try:
            super().__init__(vllm_config, **options)
        finally:
            kernels.enable_jit_warmup = warms_up
        self.wo_a.is_bmm = False
        if self.n_local_groups > 1:  # Marlin has no batched product; one group needs none.
            self.wo_a.quant_method = _WidenedWhenLoaded(self.wo_a.weight)

    @classmethod
    def get_padded_num_q_heads(cls, num_heads: int) -> int:
        """The kernel for 8 heads wants two blocks on an SM, which only an A100 has room for."""
        return max(16, 1 << (num_heads - 1).bit_length())

    def _get_indexer_cls(self, vllm_config: VllmConfig) -> type[AmpereIndexer]:
        return AmpereIndexer

    def forward_mqa(self, q: Tensor, kv: Tensor, positions: Tensor, output: Tensor) -> None:
        """Prefill and decode tokens alike read their keys from the pages. It undoes RoPE too."""
        by_layer = get_forward_context().attn_metadata
        if not isinstance(by_layer, dict):  # a profiling run
            output.zero_()
            return
        window: DeepseekSparseSWAMetadata = by_layer[self.swa_cache_layer.prefix]
        decoded = window.num_decode_tokens
        end = decoded + window.num_prefill_tokens
        output[end:].zero_()
        for rows, slots, counts in (
            (slice(0, decoded), window.decode_swa_indices, window.decode_swa_lens),
            (slice(decoded, end), window.prefill_swa_indices, window.prefill_swa_lens),
        ):
            if rows.start < rows.stop:
                sparse_mla(
                    *(q[rows], self.swa_cache_layer.kv_cache, slots.flatten(1), counts),
                    *self._compressed_keys(by_layer.get(self.prefix), window, rows),
                    *(self.attn_sink, self.scale, positions[rows], self.rotary_emb.cos_sin_cache),
                    output[rows],
                    v4_records=True,
                )

    def _compressed_keys(
        self, compressed: DeepseekV4FlashMLAMetadata, window: DeepseekSparseSWAMetadata, rows: slice
    ) -> tuple[Tensor | None, ...]:
        """The cache, the slots in it that each row sees, and how many those are."""
        if self.compress_ratio == 1:
            return None, None, None
        if self.indexer is not None:
            chosen = self.topk_indices_buffer[rows]
        elif rows.start < window.num_decode_tokens:
            slots = compressed.c128a_global_decode_topk_indices
            return self.kv_cache, slots.flatten(1), compressed.c128a_decode_topk_lens
        else:
            chosen = compressed.c128a_prefill_topk_indices
        return self.kv_cache, *compute_global_topk_indices_and_lens(
            chosen,
            window.token_to_req_indices[rows],
            compressed.block_table,
            compressed.block_size // self.compress_ratio,
            window.is_valid_token[rows],
        )

    def _o_proj(self, o: Tensor, positions: Tensor) -> Tensor:
        if (groups := self.n_local_groups) == 1:
            return self.wo_b(self.wo_a(o.flatten(1).contiguous()))
        mixed = o.new_empty(len(o), groups, self.o_lora_rank)
        weight = self.wo_a.weight.view(groups, self.o_lora_rank, -1)
        torch.bmm(o.view(len(o), groups, -1).transpose(0, 1), weight.mT, out=mixed.transpose(0, 1))
        return self.wo_b(mixed.flatten(1))

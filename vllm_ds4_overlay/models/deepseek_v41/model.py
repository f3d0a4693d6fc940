"""The sizes of a DeepSeek V4.1 checkpoint, and the layers that it makes of the shared decoder."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.models.base import Config, Miniature
from vllm_ds4_overlay.models.decoder import tensors as shared
from vllm_ds4_overlay.models.decoder.config import config_size
from vllm_ds4_overlay.models.decoder.model import Decoder, read_fields
from vllm_ds4_overlay.models.deepseek_v41 import config as keys
from vllm_ds4_overlay.models.deepseek_v41 import releases, tensors, tiny
from vllm_ds4_overlay.sharding.plan import HEADS, VOCAB, Dimension, Group
from vllm_ds4_overlay.sharding.storage import MXFP8_BLOCK, Format
from vllm_ds4_overlay.sharding.tensors import TensorSpec

_VOCAB_BLOCK = 32  # so that the released vocabulary is not padded where vLLM divides it


@dataclass(frozen=True, kw_only=True)
class DeepseekV41(Decoder):
    NAME, KEY = "DeepSeek V4.1", "v4.1"
    RELEASES = releases.RELEASES
    PARSER, BLOCK_SIZE = "deepseek_v41", None
    MINIATURE = Miniature(
        tiny.tiny_config,
        keys.cut_to,
        keys.with_tokenizer,
        reserved_tokens={releases.IMAGE_TOKEN_ID: releases.IMAGE_TOKEN},
        in_transformers=False,
    )

    kv_sources: tuple[int, ...]  # the layers that write the compressed caches, which others read
    index_sources: tuple[int, ...]
    candidate_blocks: int  # that one indexer leaves for the later ones to choose from
    engram: keys.Engram
    tower: keys.VisionTower
    draft_experts: int
    draft_experts_per_tok: int

    matches = staticmethod(keys.matches)
    needs_plan = staticmethod(keys.needs_plan)
    draft_fault = staticmethod(keys.draft_fault)

    @staticmethod
    def draft_in(config: Config) -> Draft | None:
        return keys.read_draft(config)[0]

    @classmethod
    def from_config(cls, config: Config) -> Self:
        flat = keys.flatten(config)
        ratios, (kv_sources, index_sources) = keys.read_ratios(flat), keys.read_sources(flat)
        fields = read_fields(flat, *keys.read_draft(config))
        keys.check_formats(flat)

        def of_draft(key: str) -> int:
            return config_size(f"dspark_{key}", flat.get(f"dspark_{key}") or flat[key], most=4096)

        candidates = flat.get("candidate_topk_blocks", 0)
        return cls(
            **fields,
            config=config,
            compress_ratios=ratios,
            draft_expert_format=Format.MXFP4,
            kv_sources=kv_sources,
            index_sources=index_sources,
            candidate_blocks=config_size("candidate_topk_blocks", candidates, least=0),
            engram=keys.read_engram(flat),
            tower=keys.read_vision(flat),
            draft_experts=of_draft("n_routed_experts"),
            draft_experts_per_tok=of_draft("num_experts_per_tok"),
        )

    @cached_property
    def dimensions(self) -> Mapping[str, Dimension]:
        usual = super().dimensions
        keys_and_value = (self.hc_mult + 1) * self.hidden_size
        return {
            **usual,
            HEADS: replace(usual[HEADS], droppable=False),
            VOCAB: replace(usual[VOCAB], block=_VOCAB_BLOCK),
            tensors.ENGRAM_OUTPUT: Dimension(keys_and_value, MXFP8_BLOCK, Group.EVEN_OR_WHOLE),
        }

    @cached_property
    def target_tensors(self) -> tuple[TensorSpec, ...]:
        specs = [*shared.vocabulary(self), shared.norm("norm", self.hidden_size)]
        for layer in range(self.layers):
            specs += shared.under(f"layers.{layer}", layer, tensors.as_mxfp8(self._layer(layer)))
        return tuple(specs)

    def _layer(self, layer: int) -> Iterator[TensorSpec]:
        yield from shared.attention(self)
        yield from shared.beside_attention(self)
        if layer in self.kv_sources:
            yield from tensors.kv_source(self, layer)
        if layer in self.index_sources:
            yield from shared.indexer_queries(self)
        if rows := dict(self.engram.rows).get(layer):
            yield from tensors.engram_layer(self, self.engram, rows)

    @cached_property
    def draft_tensors(self) -> tuple[TensorSpec, ...]:
        return tuple(tensors.draft_tensors(self.of_draft))

    @cached_property
    def foreign_tensors(self) -> tuple[TensorSpec, ...]:
        return tuple(tensors.vision_tensors(self.tower, self.hidden_size))

    @property
    def of_draft(self) -> Self:
        return replace(
            self,
            n_routed_experts=self.draft_experts,
            num_experts_per_tok=self.draft_experts_per_tok,
        )

"""The sizes of a DeepSeek V4.1 checkpoint, and the tensors that they imply."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from vllm_ds4_overlay.models.base import Config, Miniature
from vllm_ds4_overlay.models.decoder import tensors
from vllm_ds4_overlay.models.decoder.config import config_size
from vllm_ds4_overlay.models.decoder.model import Decoder
from vllm_ds4_overlay.models.deepseek_v41 import config as keys
from vllm_ds4_overlay.models.deepseek_v41 import releases, tiny
from vllm_ds4_overlay.sharding.plan import HEADS, VOCAB, Dimension, Group
from vllm_ds4_overlay.sharding.storage import MXFP8_BLOCK, SCALE_GROUP, Format
from vllm_ds4_overlay.sharding.tensors import Split, TensorSpec

ENGRAM_OUTPUT = "Engram output width"
TABLE = ".engram.embed."  # in the names of a table and of its scales
# In the names of the tower's matrices that vLLM divides, where its heads divide.
TOWER_MATRICES = (".attn.w", ".mlp.w", "aligner.w")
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
    _read_draft = staticmethod(keys.read_draft)

    @classmethod
    def from_config(cls, config: Config) -> Self:
        flat = keys.flatten(config)
        ratios, (kv_sources, index_sources) = keys.read_ratios(flat), keys.read_sources(flat)
        fields = cls._read_fields(flat)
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
            ENGRAM_OUTPUT: Dimension(keys_and_value, MXFP8_BLOCK, Group.EVEN_OR_WHOLE),
        }

    @cached_property
    def target_tensors(self) -> tuple[TensorSpec, ...]:
        return tuple(_target_tensors(self))

    @cached_property
    def draft_tensors(self) -> tuple[TensorSpec, ...]:
        return tuple(_draft_tensors(self.of_draft))

    @cached_property
    def foreign_tensors(self) -> tuple[TensorSpec, ...]:
        return tuple(_vision_tensors(self.tower, self.hidden_size))

    @property
    def of_draft(self) -> Self:
        return replace(
            self,
            n_routed_experts=self.draft_experts,
            num_experts_per_tok=self.draft_experts_per_tok,
        )


def _target_tensors(m: DeepseekV41) -> Iterator[TensorSpec]:
    yield from tensors.vocabulary(m)
    yield tensors.norm("norm", m.hidden_size)
    for layer in range(m.layers):
        parts = [*tensors.attention(m), *tensors.beside_attention(m)]
        parts += [*_sources(m, layer), *_engram(m, layer)]
        yield from tensors.under(f"layers.{layer}", layer, _as_mxfp8(parts))


def _draft_tensors(m: DeepseekV41) -> Iterator[TensorSpec]:
    for stage in range(m.draft_stages):
        parts = [*tensors.attention(m), *tensors.beside_attention(m)]
        parts += tensors.dspark_ends(m, stage, ("embed", "head"))
        parts += [tensors.norm("norm", m.hidden_size)] * (stage == m.draft_stages - 1)
        yield from tensors.under(f"mtp.{stage}", m.layers + stage, _as_mxfp8(parts))


def _vision_tensors(tower: keys.VisionTower, hidden: int) -> Iterator[TensorSpec]:
    if not tower.n_layers:
        return

    def linear(name: str, rows: int, columns: int, bias: bool = True) -> Iterator[TensorSpec]:
        yield TensorSpec(f"{name}.weight", "BF16", (rows, columns))
        yield from [TensorSpec(f"{name}.bias", "BF16", (rows,))] * bias

    yield from linear("vision.patch_embed.proj", tower.dim, 3 * tower.patch_size**2)
    for block in (f"vision.blocks.{n}" for n in range(tower.n_layers)):
        yield from linear(f"{block}.attn.wqkv", 3 * tower.dim, tower.dim)
        yield from linear(f"{block}.attn.wo", tower.dim, tower.dim)
        yield from linear(f"{block}.mlp.w1", 2 * tower.inter_dim, tower.dim, bias=False)
        yield from linear(f"{block}.mlp.w2", tower.dim, tower.inter_dim, bias=False)
        yield from (tensors.norm(f"{block}.norm{n}", tower.dim) for n in (1, 2))
    yield tensors.norm("vision.norm", tower.dim)
    yield from linear("aligner.w1", hidden, tower.dim * tower.downsample_ratio**2)
    yield from linear("aligner.w2", hidden, hidden)
    yield from (TensorSpec(f"image_{n}", "BF16", (hidden,)) for n in ("start", "end", "newline"))


def _as_mxfp8(specs: Iterable[TensorSpec]) -> Iterator[TensorSpec]:
    """vLLM keeps a dense layer's scales for each row."""
    for spec in specs:
        is_dense_scale = spec.is_scale and not (spec.experts or TABLE in f".{spec.name}")
        yield replace(spec, row_copies=MXFP8_BLOCK if is_dense_scale else 1)


def _sources(m: DeepseekV41, layer: int) -> Iterator[TensorSpec]:
    """Of the layers that compress or choose keys for the layers after them. All are replicated."""
    if layer in m.kv_sources:
        yield tensors.norm("attn.compressor.norm", m.head_dim)
        for name in ("wkv", "wgate") if m.compress_ratios[layer] > 1 else ("wkv",):
            yield TensorSpec(f"attn.compressor.{name}.weight", "BF16", (m.head_dim, m.hidden_size))
        yield TensorSpec("attn.indexer.wk.weight", "BF16", (m.index_head_dim, m.head_dim))
        yield tensors.norm("attn.indexer.k_norm", m.index_head_dim)
    if layer in m.index_sources:
        yield from tensors.indexer_queries(m)


def _engram(m: DeepseekV41, layer: int) -> Iterator[TensorSpec]:
    """vLLM gives each rank whole hash heads of the table by itself, at any size."""
    if not (rows := dict(m.engram.rows).get(layer)):
        return
    width = m.engram.head_dim
    yield TensorSpec("engram.embed.weight", "F8_E4M3", (rows, width))
    yield TensorSpec("engram.embed.scale", "F8_E8M0", (rows, SCALE_GROUP.count(width)))
    outputs, split = m.dimensions[ENGRAM_OUTPUT].total, Split(ENGRAM_OUTPUT, 0, "engram.wkv.weight")
    yield from tensors.matrix(m, "engram.wkv", outputs, m.engram.heads * width, split)
    for name in ("q_weight", "k_weight"):
        yield TensorSpec(f"engram.{name}", "BF16", (m.hc_mult, m.hidden_size))

"""The sizes and formats of a DeepSeek V4 checkpoint, and the tensors that they imply."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, Self

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.models.base import Config, Miniature
from vllm_ds4_overlay.models.decoder import config as shared
from vllm_ds4_overlay.models.decoder import tensors
from vllm_ds4_overlay.models.decoder.model import Decoder
from vllm_ds4_overlay.models.deepseek_v4 import config as keys
from vllm_ds4_overlay.models.deepseek_v4 import releases, tiny
from vllm_ds4_overlay.sharding.storage import Format
from vllm_ds4_overlay.sharding.tensors import TensorSpec

BLOCK_SIZE = 256


@dataclass(frozen=True, kw_only=True)
class DeepseekV4(Decoder):
    NAME, KEY = "DeepSeek V4", "v4"
    RELEASES = releases.RELEASES
    PARSER, BLOCK_SIZE = "deepseek_v4", BLOCK_SIZE
    MINIATURE = Miniature(tiny.tiny_config, keys.cut_to)

    num_hash_layers: int

    matches = staticmethod(shared.has_sizes)
    needs_plan = staticmethod(shared.needs_plan)
    draft_fault = staticmethod(keys.draft_fault)
    _read_draft = staticmethod(keys.read_draft)

    @classmethod
    def from_config(cls, config: Config) -> Self:
        if "o_groups" not in config:
            names = str(config.get("architectures") or config.get("model_type"))
            raise BadInputError(f"config: this is not DeepSeek V4, but {names[:80]}")
        fields = cls._read_fields(config)
        experts, kinds = fields["expert_format"], shared.read_list(config, "mlp_layer_types")
        mixed = keys.keeps_mxfp4_draft(config) and experts is Format.NVFP4
        return cls(
            **fields,
            config=config,
            compress_ratios=keys.read_ratios(config)[0],
            draft_expert_format=Format.MXFP4 if mixed else experts,
            num_hash_layers=(
                kinds.count("hash_moe") if kinds else shared.size_at(config, "num_hash_layers", 0)
            ),
        )

    @cached_property
    def target_tensors(self) -> tuple[TensorSpec, ...]:
        return tuple(_target_tensors(self))

    @cached_property
    def draft_tensors(self) -> tuple[TensorSpec, ...]:
        return tuple(_draft_tensors(self.of_draft))

    def corrections(self, target: Format | None, draft: Format | None) -> dict[str, Any]:
        if target is None or Format.PLAIN in (target, self.expert_format):
            return {}
        return keys.corrections(self.config, self.expert_format, target, draft)


def _target_tensors(m: DeepseekV4) -> Iterator[TensorSpec]:
    yield from tensors.vocabulary(m)
    yield from _final_norm(m)
    for layer, ratio in enumerate(m.compress_ratios):
        attention = (replace(spec, needs_heads=True) for spec in _attention(m, ratio))
        rest = tensors.beside_attention(m, hashed=layer < m.num_hash_layers)
        yield from tensors.under(f"layers.{layer}", layer, chain(attention, rest))


def _draft_tensors(m: DeepseekV4) -> Iterator[TensorSpec]:
    for stage in range(m.draft_stages):
        yield from tensors.under(f"mtp.{stage}", m.layers + stage, _draft_stage(m, stage))


def _draft_stage(m: DeepseekV4, stage: int) -> Iterator[TensorSpec]:
    # Every rank keeps the small replicated ones: DSpark computes its context's keys with them.
    yield from (replace(spec, needs_heads=spec.split is not None) for spec in tensors.attention(m))
    yield from tensors.beside_attention(m)
    if m.draft is Draft.MTP:
        for source in ("e", "h"):
            yield from tensors.matrix(m, f"{source}_proj", m.hidden_size, m.hidden_size)
            yield tensors.norm(f"{source}norm", m.hidden_size)
        yield from _final_norm(m)
        return
    if stage == m.draft_stages - 1:
        yield from _final_norm(m)
    yield from tensors.dspark_ends(m, stage, ("markov_w1", "markov_w2"))


def _attention(m: DeepseekV4, ratio: int) -> Iterator[TensorSpec]:
    yield from tensors.attention(m)
    if ratio:
        yield from _compressor(m, "attn.compressor", ratio, m.head_dim)
    if ratio == keys.INDEXED_RATIO:
        yield from tensors.indexer_queries(m)
        yield from _compressor(m, "attn.indexer.compressor", ratio, m.index_head_dim)


def _compressor(m: DeepseekV4, name: str, ratio: int, head_dim: int) -> Iterator[TensorSpec]:
    width = head_dim * (2 if ratio == keys.INDEXED_RATIO else 1)
    yield TensorSpec(f"{name}.ape", "F32", (ratio, width))
    yield tensors.norm(f"{name}.norm", head_dim)
    for projection in ("wkv", "wgate"):
        yield TensorSpec(f"{name}.{projection}.weight", "BF16", (width, m.hidden_size))


def _final_norm(m: DeepseekV4) -> Iterator[TensorSpec]:
    yield tensors.norm("norm", m.hidden_size)
    yield from tensors.hyper_connection(m, "hc_head", m.hc_mult, scales=1)

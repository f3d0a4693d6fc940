"""Every tensor that a DeepSeek V4 checkpoint holds: the shared decoder's, and what V4 adds."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.models.decoder import tensors as shared
from vllm_ds4_overlay.models.decoder.model import Decoder
from vllm_ds4_overlay.models.deepseek_v4.config import INDEXED_RATIO
from vllm_ds4_overlay.sharding.tensors import TensorSpec


def target_tensors(m: Decoder, hash_layers: int) -> Iterator[TensorSpec]:
    yield from shared.vocabulary(m)
    yield from _final_norm(m)
    for layer, ratio in enumerate(m.compress_ratios):
        attention = (replace(spec, needs_heads=True) for spec in _attention(m, ratio))
        rest = shared.beside_attention(m, hashed=layer < hash_layers)
        yield from shared.under(f"layers.{layer}", layer, chain(attention, rest))


def draft_tensors(m: Decoder) -> Iterator[TensorSpec]:
    for stage in range(m.draft_stages):
        yield from shared.under(f"mtp.{stage}", m.layers + stage, _draft_stage(m, stage))


def _draft_stage(m: Decoder, stage: int) -> Iterator[TensorSpec]:
    # Every rank keeps the small replicated ones: DSpark computes its context's keys with them.
    yield from (replace(spec, needs_heads=spec.split is not None) for spec in shared.attention(m))
    yield from shared.beside_attention(m)
    if m.draft is Draft.MTP:
        for source in ("e", "h"):
            yield from shared.matrix(m, f"{source}_proj", m.hidden_size, m.hidden_size)
            yield shared.norm(f"{source}norm", m.hidden_size)
        yield from _final_norm(m)
        return
    if stage == m.draft_stages - 1:
        yield from _final_norm(m)
    yield from shared.dspark_ends(m, stage, ("markov_w1", "markov_w2"))


def _attention(m: Decoder, ratio: int) -> Iterator[TensorSpec]:
    yield from shared.attention(m)
    if ratio:
        yield from _compressor(m, "attn.compressor", ratio, m.head_dim)
    if ratio == INDEXED_RATIO:
        yield from shared.indexer_queries(m)
        yield from _compressor(m, "attn.indexer.compressor", ratio, m.index_head_dim)


def _compressor(m: Decoder, name: str, ratio: int, head_dim: int) -> Iterator[TensorSpec]:
    width = head_dim * (2 if ratio == INDEXED_RATIO else 1)
    yield TensorSpec(f"{name}.ape", "F32", (ratio, width))
    yield shared.norm(f"{name}.norm", head_dim)
    for projection in ("wkv", "wgate"):
        yield TensorSpec(f"{name}.{projection}.weight", "BF16", (width, m.hidden_size))


def _final_norm(m: Decoder) -> Iterator[TensorSpec]:
    yield shared.norm("norm", m.hidden_size)
    yield from shared.hyper_connection(m, "hc_head", m.hc_mult, scales=1)

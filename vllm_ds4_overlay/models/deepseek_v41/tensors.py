"""The tensors that DeepSeek V4.1 adds to the shared decoder."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from vllm_ds4_overlay.models.decoder import tensors as shared
from vllm_ds4_overlay.models.decoder.model import Decoder
from vllm_ds4_overlay.models.deepseek_v41.config import Engram, VisionTower
from vllm_ds4_overlay.sharding.storage import MXFP8_BLOCK, SCALE_GROUP
from vllm_ds4_overlay.sharding.tensors import Split, TensorSpec

ENGRAM_OUTPUT = "Engram output width"
TABLE = ".engram.embed."  # in the names of a table and of its scales
# In the names of the tower's matrices that vLLM divides, where its heads divide.
TOWER_MATRICES = (".attn.w", ".mlp.w", "aligner.w")


def draft_tensors(m: Decoder) -> Iterator[TensorSpec]:
    for stage in range(m.draft_stages):
        parts = [*shared.attention(m), *shared.beside_attention(m)]
        parts += shared.dspark_ends(m, stage, ("embed", "head"))
        parts += [shared.norm("norm", m.hidden_size)] * (stage == m.draft_stages - 1)
        yield from shared.under(f"mtp.{stage}", m.layers + stage, as_mxfp8(parts))


def vision_tensors(tower: VisionTower, hidden: int) -> Iterator[TensorSpec]:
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
        yield from (shared.norm(f"{block}.norm{n}", tower.dim) for n in (1, 2))
    yield shared.norm("vision.norm", tower.dim)
    yield from linear("aligner.w1", hidden, tower.dim * tower.downsample_ratio**2)
    yield from linear("aligner.w2", hidden, hidden)
    yield from (TensorSpec(f"image_{n}", "BF16", (hidden,)) for n in ("start", "end", "newline"))


def as_mxfp8(specs: Iterable[TensorSpec]) -> Iterator[TensorSpec]:
    """vLLM keeps a dense layer's scales for each row."""
    for spec in specs:
        is_dense_scale = spec.is_scale and not (spec.experts or TABLE in f".{spec.name}")
        yield replace(spec, row_copies=MXFP8_BLOCK if is_dense_scale else 1)


def kv_source(m: Decoder, layer: int) -> Iterator[TensorSpec]:
    """Of a layer that compresses for the layers after it. All are replicated."""
    yield shared.norm("attn.compressor.norm", m.head_dim)
    for name in ("wkv", "wgate") if m.compress_ratios[layer] > 1 else ("wkv",):
        yield TensorSpec(f"attn.compressor.{name}.weight", "BF16", (m.head_dim, m.hidden_size))
    yield TensorSpec("attn.indexer.wk.weight", "BF16", (m.index_head_dim, m.head_dim))
    yield shared.norm("attn.indexer.k_norm", m.index_head_dim)


def engram_layer(m: Decoder, engram: Engram, rows: int) -> Iterator[TensorSpec]:
    """vLLM gives each rank whole hash heads of the table by itself, at any size."""
    width = engram.head_dim
    yield TensorSpec("engram.embed.weight", "F8_E4M3", (rows, width))
    yield TensorSpec("engram.embed.scale", "F8_E8M0", (rows, SCALE_GROUP.count(width)))
    outputs, split = m.dimensions[ENGRAM_OUTPUT].total, Split(ENGRAM_OUTPUT, 0, "engram.wkv.weight")
    yield from shared.matrix(m, "engram.wkv", outputs, engram.heads * width, split)
    for name in ("q_weight", "k_weight"):
        yield TensorSpec(f"engram.{name}", "BF16", (m.hc_mult, m.hidden_size))

"""Every tensor that a checkpoint of a given geometry holds, and how each is split."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from vllm_ds4_overlay.errors import BadInputError, Ds4Error
from vllm_ds4_overlay.plan.draft import draft_stages
from vllm_ds4_overlay.plan.geometry import Draft, Format, Geometry
from vllm_ds4_overlay.plan.shard_plan import Dim, ShardPlan
from vllm_ds4_overlay.plan.shards import Shard
from vllm_ds4_overlay.plan.storage import (
    ELEMENT,
    FP4_BYTE,
    NVFP4_SCALE_GROUP,
    SCALE_GROUP,
    StorageUnit,
    fp8_block,
)

DTYPE_BYTES = {"I8": 1, "U8": 1, "F8_E4M3": 1, "F8_E8M0": 1, "BF16": 2, "F32": 4, "I64": 8}
# What a converted checkpoint may store in place of each released dtype.
_ACCEPTED = {
    "I8": ("I8", "U8"),
    "U8": ("I8", "U8"),
    "F8_E4M3": ("F8_E4M3",),
    "BF16": ("BF16", "F16", "F32"),
    "F32": ("BF16", "F16", "F32", "F8_E8M0"),
    "I64": ("I64", "I32"),
}
_SCALE_DTYPES = ("F8_E8M0", "U8", "BF16", "F16", "F32")  # the loader converts between them
# Conversion tools spell the released `.scale` as vLLM's parameters do; vLLM takes either.
_SCALE_ALIAS = re.compile(r"\.weight_scale(_inv)?$")
_FOREIGN = re.compile(r"vision\.|aligner\.|image_|mtp\.\d+\.(emb\.tok_emb|embed|head)\.weight$")
_EXPERT = re.compile(r"(?<=\.experts\.)\d+")
_INDEXED_RATIO = 4  # layers of this ratio overlap their windows and have an indexer


@dataclass(frozen=True)
class Split:
    dim: Dim
    axis: int
    unit: StorageUnit = ELEMENT


@dataclass(frozen=True)
class TensorSpec:
    name: str  # with * for the number of a routed expert
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]  # as stored
    split: Split | None = None
    layer: int | None = None
    experts: int = 0  # how many routed experts have such a tensor

    @property
    def is_scale(self) -> bool:
        """Of FP8 blocks or of MXFP4 groups. NVFP4's scales have names of their own."""
        return self.name.endswith(".scale")

    def name_for(self, expert: int | None) -> str:
        return self.name.replace("*", str(expert))

    def names(self) -> list[str]:
        return [self.name_for(expert) for expert in range(self.experts or 1)]

    def stored_shard(self, plan: ShardPlan, rank: int) -> Shard | None:
        """A rank's part along `split.axis` in stored entries; None if it holds all of it."""
        if self.split is None or not plan.splits(self.split.dim):
            return None
        shard = self.split.unit.stored(plan.shard(self.split.dim, rank, self.layer or 0))
        if shard.total != self.shape[self.split.axis]:
            raise Ds4Error(f"{self.name} {list(self.shape)} does not span the {self.split.dim}")
        return shard

    def allocated_shape(self, plan: ShardPlan, rank: int) -> tuple[int, ...]:
        shape = list(self.shape)
        if self.split and (shard := self.stored_shard(plan, rank)):
            shape[self.split.axis] = shard.allocated
        return tuple(shape)

    def allocated_bytes(self, plan: ShardPlan, rank: int) -> int:
        return math.prod(self.allocated_shape(plan, rank)) * DTYPE_BYTES[self.dtype]


class Catalogue:
    """Finds the spec of a stored tensor, and checks the tensor against it."""

    def __init__(self, specs: Iterable[TensorSpec]) -> None:
        self.specs = {spec.name: spec for spec in specs}

    @staticmethod
    def is_foreign(name: str) -> bool:
        """Stored, but not the plan's: a vision tower, or a draft's copy of what it shares."""
        return bool(_FOREIGN.match(name))

    def check(self, name: str, dtype: str, shape: Sequence[int]) -> tuple[TensorSpec, int | None]:
        """Returns the spec, and the number of the routed expert if the tensor has one."""
        key, expert = name, None
        if match := _EXPERT.search(name):
            key, expert = f"{name[: match.start()]}*{name[match.end() :]}", int(match[0])
        spec = self.specs.get(key) or self.specs.get(_SCALE_ALIAS.sub(".scale", key))
        if spec is None or (expert is not None and expert >= spec.experts):
            raise BadInputError(f"the checkpoint holds {name}, for which its config has no place")
        fits = tuple(shape) == spec.shape or (not spec.shape and math.prod(shape) == 1)
        if not fits or dtype not in (_SCALE_DTYPES if spec.is_scale else _ACCEPTED[spec.dtype]):
            raise BadInputError(
                f"the checkpoint's {name} is {dtype} {list(shape)}, "
                f"but its config calls for {spec.dtype} {list(spec.shape)}"
            )
        return spec, expert


def target_tensors(g: Geometry) -> Iterator[TensorSpec]:
    for name in ("embed", "head"):
        yield TensorSpec(f"{name}.weight", "BF16", (g.vocab, g.hidden), Split(Dim.VOCAB, 0))
    yield from _final_norm(g)
    for layer, ratio in enumerate(g.ratios):
        yield from _under(f"layers.{layer}", layer, _decoder(g, ratio, layer < g.hash_layers))


def draft_tensors(g: Geometry) -> Iterator[TensorSpec]:
    """The draft's own tensors. It shares the target's embedding and head."""
    g = g.of_draft
    for stage in draft_stages(g):
        yield from _under(f"mtp.{stage.stage}", stage.layer, _draft_stage(g, stage.stage))


def _under(prefix: str, layer: int, specs: Iterator[TensorSpec]) -> Iterator[TensorSpec]:
    return (replace(spec, name=f"{prefix}.{spec.name}", layer=layer) for spec in specs)


def _draft_stage(g: Geometry, stage: int) -> Iterator[TensorSpec]:
    yield from _decoder(g, ratio=0, hashed=False)
    if g.draft is Draft.MTP:
        for source in ("e", "h"):
            yield from _matrix(g, f"{source}_proj", g.hidden, g.hidden)
            yield _norm(f"{source}norm", g.hidden)
        yield from _final_norm(g)
        return
    if stage == 0:
        yield from _matrix(g, "main_proj", g.hidden, g.dspark_inputs * g.hidden)
        yield _norm("main_norm", g.hidden)
    if stage == g.draft_stages - 1:
        yield from _final_norm(g)
        for name in ("markov_w1", "markov_w2"):
            yield TensorSpec(f"markov_head.{name}.weight", "BF16", (g.vocab, g.markov_rank))
        yield TensorSpec("confidence_head.proj.weight", "BF16", (1, g.hidden + g.markov_rank))


def _decoder(g: Geometry, ratio: int, hashed: bool) -> Iterator[TensorSpec]:
    yield from _attention(g, ratio)
    yield from _feed_forward(g, hashed)
    for part in ("attn", "ffn"):
        yield _norm(f"{part}_norm", g.hidden)
        yield from _hyper_connection(g, f"hc_{part}", (2 + g.streams) * g.streams, scales=3)


def _attention(g: Geometry, ratio: int) -> Iterator[TensorSpec]:
    outputs = g.groups * g.o_rank
    yield TensorSpec("attn.attn_sink", "F32", (g.heads,), Split(Dim.HEADS, 0))
    yield from _matrix(g, "attn.wq_a", g.q_rank, g.hidden)
    yield from _matrix(g, "attn.wq_b", g.heads * g.head_dim, g.q_rank, Split(Dim.QUERY, 0))
    yield from _matrix(g, "attn.wkv", g.head_dim, g.hidden)
    group_input = g.heads_per_group * g.head_dim
    yield from _matrix(g, "attn.wo_a", outputs, group_input, Split(Dim.GROUP_OUTPUT, 0))
    yield from _matrix(g, "attn.wo_b", g.hidden, outputs, Split(Dim.GROUP_OUTPUT, 1))
    yield _norm("attn.q_norm", g.q_rank)
    yield _norm("attn.kv_norm", g.head_dim)
    if ratio:
        yield from _compressor(g, "attn.compressor", ratio, g.head_dim)
    if ratio == _INDEXED_RATIO:
        # Replicated, though its wq_b is named like the sharded one above.
        yield from _matrix(g, "attn.indexer.wq_b", g.index_heads * g.index_head_dim, g.q_rank)
        yield TensorSpec("attn.indexer.weights_proj.weight", "BF16", (g.index_heads, g.hidden))
        yield from _compressor(g, "attn.indexer.compressor", ratio, g.index_head_dim)


def _compressor(g: Geometry, name: str, ratio: int, head_dim: int) -> Iterator[TensorSpec]:
    width = head_dim * (2 if ratio == _INDEXED_RATIO else 1)
    yield TensorSpec(f"{name}.ape", "F32", (ratio, width))
    yield _norm(f"{name}.norm", head_dim)
    for projection in ("wkv", "wgate"):
        yield TensorSpec(f"{name}.{projection}.weight", "BF16", (width, g.hidden))


def _feed_forward(g: Geometry, hashed: bool) -> Iterator[TensorSpec]:
    yield TensorSpec("ffn.gate.weight", "BF16", (g.experts, g.hidden))
    if hashed:
        yield TensorSpec("ffn.gate.tid2eid", "I64", (g.vocab, g.experts_per_token))
    if g.vision or not hashed:
        yield TensorSpec("ffn.gate.bias", "F32", (g.experts,))
    if g.vision:
        yield TensorSpec("ffn.gate.bias_vl", "F32", (g.experts,))
    if g.shared_width:
        yield from _expert(g, "ffn.shared_experts", g.shared_width, Dim.SHARED)
    for spec in _expert(g, "ffn.experts.*", g.expert_width, Dim.ROUTED):
        yield replace(spec, experts=g.experts)


def _expert(g: Geometry, name: str, width: int, dim: Dim) -> Iterator[TensorSpec]:
    yield from _matrix(g, f"{name}.w1", width, g.hidden, Split(dim, 0))
    yield from _matrix(g, f"{name}.w2", g.hidden, width, Split(dim, 1))
    yield from _matrix(g, f"{name}.w3", width, g.hidden, Split(dim, 0))


def _matrix(
    g: Geometry, name: str, rows: int, columns: int, split: Split | None = None
) -> Iterator[TensorSpec]:
    routed = split is not None and split.dim is Dim.ROUTED
    stored_as = g.expert_format if routed else g.dense_format
    block = fp8_block(g.fp8_block or 1)
    block_scale = "F32" if g.expert_format is Format.FP8 else "F8_E8M0"
    parts = {
        Format.PLAIN: [("weight", "BF16", ELEMENT, ELEMENT)],
        Format.FP8: [("weight", "F8_E4M3", ELEMENT, ELEMENT), ("scale", block_scale, block, block)],
        Format.MXFP4: [
            ("weight", "I8", ELEMENT, FP4_BYTE),
            ("scale", "F8_E8M0", ELEMENT, SCALE_GROUP),
        ],
        Format.NVFP4: [
            ("weight", "U8", ELEMENT, FP4_BYTE),
            ("weight_scale", "F8_E4M3", ELEMENT, NVFP4_SCALE_GROUP),
        ],
    }[stored_as]
    if stored_as is Format.NVFP4:
        yield from (
            TensorSpec(f"{name}.{part}", "F32", ()) for part in ("weight_scale_2", "input_scale")
        )
    for part, dtype, *units in parts:
        shape = (units[0].count(rows), units[1].count(columns))
        in_units = replace(split, unit=units[split.axis]) if split else None
        yield TensorSpec(f"{name}.{part}", dtype, shape, in_units)


def _final_norm(g: Geometry) -> Iterator[TensorSpec]:
    yield _norm("norm", g.hidden)
    yield from _hyper_connection(g, "hc_head", g.streams, scales=1)


def _hyper_connection(g: Geometry, name: str, mixes: int, scales: int) -> Iterator[TensorSpec]:
    yield TensorSpec(f"{name}_fn", "F32", (mixes, g.streams * g.hidden))
    yield TensorSpec(f"{name}_base", "F32", (mixes,))
    yield TensorSpec(f"{name}_scale", "F32", (scales,))


def _norm(name: str, size: int) -> TensorSpec:
    return TensorSpec(f"{name}.weight", "BF16", (size,))

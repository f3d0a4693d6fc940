"""The tensors of the shared decoder, how each is split, and where vLLM keeps it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from vllm_ds4_overlay.models.decoder.model import GROUP_OUTPUT, QUERY, Decoder
from vllm_ds4_overlay.sharding.plan import HEADS, ROUTED, SHARED, VOCAB
from vllm_ds4_overlay.sharding.storage import (
    ELEMENT,
    FP4_BYTE,
    NVFP4_SCALE_GROUP,
    SCALE_GROUP,
    Format,
    fp8_block,
)
from vllm_ds4_overlay.sharding.tensors import Split, TensorSpec

# The parameters of the stacked gate and up projections, and of the down projection.
_EXPERT_PARAMETERS = {
    SHARED: ("ffn.shared_experts.gate_up_proj.weight", "ffn.shared_experts.down_proj.weight"),
    ROUTED: ("ffn.experts.routed_experts.w13_weight", "ffn.experts.routed_experts.w2_weight"),
}


def vocabulary(m: Decoder) -> Iterator[TensorSpec]:
    for name, module in {"embed": "model.embed_tokens", "head": "lm_head"}.items():
        split = Split(VOCAB, 0, f"{module}.weight")
        yield TensorSpec(f"{name}.weight", "BF16", (m.vocab_size, m.hidden_size), split)


def under(prefix: str, layer: int, specs: Iterable[TensorSpec]) -> Iterator[TensorSpec]:
    return (replace(spec, name=f"{prefix}.{spec.name}", layer=layer) for spec in specs)


def dspark_ends(m: Decoder, stage: int, markov: tuple[str, str]) -> Iterator[TensorSpec]:
    """The input of DSpark's first stage, and the heads of its last."""
    if stage == 0:
        yield from matrix(m, "main_proj", m.hidden_size, len(m.draft_inputs) * m.hidden_size)
        yield norm("main_norm", m.hidden_size)
    if stage == m.draft_stages - 1:
        for name in markov:
            yield TensorSpec(
                f"markov_head.{name}.weight", "BF16", (m.vocab_size, m.dspark_markov_rank)
            )
        yield TensorSpec(
            "confidence_head.proj.weight", "BF16", (1, m.hidden_size + m.dspark_markov_rank)
        )


def attention(m: Decoder) -> Iterator[TensorSpec]:
    heads, outputs = m.num_attention_heads, m.o_groups * m.o_lora_rank
    # The sinks past a rank's own belong to the heads that the attention kernel pads by itself.
    sinks = Split(HEADS, 0, "attn.attn_sink", front=True)
    yield TensorSpec("attn.attn_sink", "F32", (heads,), sinks)
    yield from matrix(m, "attn.wq_a", m.q_lora_rank, m.hidden_size)
    yield from matrix(m, "attn.wkv", m.head_dim, m.hidden_size)
    for name, rows, columns, dim, axis in (
        ("attn.wq_b", heads * m.head_dim, m.q_lora_rank, QUERY, 0),
        ("attn.wo_a", outputs, m.heads_per_group * m.head_dim, GROUP_OUTPUT, 0),
        ("attn.wo_b", m.hidden_size, outputs, GROUP_OUTPUT, 1),
    ):
        yield from matrix(m, name, rows, columns, Split(dim, axis, f"{name}.weight"))
    yield norm("attn.q_norm", m.q_lora_rank)
    yield norm("attn.kv_norm", m.head_dim)


def indexer_queries(m: Decoder) -> Iterator[TensorSpec]:
    # Replicated, though its wq_b is named like attention's sharded one.
    yield from matrix(m, "attn.indexer.wq_b", m.index_n_heads * m.index_head_dim, m.q_lora_rank)
    yield TensorSpec("attn.indexer.weights_proj.weight", "BF16", (m.index_n_heads, m.hidden_size))


def beside_attention(m: Decoder, hashed: bool = False) -> Iterator[TensorSpec]:
    """The rest of a layer: its router, its experts, its norms and its hyper-connections."""
    yield TensorSpec("ffn.gate.weight", "BF16", (m.n_routed_experts, m.hidden_size))
    if hashed:
        yield TensorSpec("ffn.gate.tid2eid", "I64", (m.vocab_size, m.num_experts_per_tok))
    if m.vision or not hashed:
        yield TensorSpec("ffn.gate.bias", "F32", (m.n_routed_experts,))
    if m.vision:
        yield TensorSpec("ffn.gate.bias_vl", "F32", (m.n_routed_experts,))
    if m.shared_width:
        yield from _expert(m, "ffn.shared_experts", m.shared_width, SHARED)
    for spec in _expert(m, "ffn.experts.*", m.moe_intermediate_size, ROUTED):
        yield replace(spec, experts=m.n_routed_experts)
    for part in ("attn", "ffn"):
        yield norm(f"{part}_norm", m.hidden_size)
        yield from hyper_connection(m, f"hc_{part}", (2 + m.hc_mult) * m.hc_mult, scales=3)


def _expert(m: Decoder, name: str, width: int, dim: str) -> Iterator[TensorSpec]:
    stacked, down = _EXPERT_PARAMETERS[dim]
    yield from matrix(m, f"{name}.w1", width, m.hidden_size, Split(dim, 0, stacked, half=0))
    yield from matrix(m, f"{name}.w2", m.hidden_size, width, Split(dim, 1, down))
    yield from matrix(m, f"{name}.w3", width, m.hidden_size, Split(dim, 0, stacked, half=1))


def matrix(
    m: Decoder, name: str, rows: int, columns: int, split: Split | None = None
) -> Iterator[TensorSpec]:
    routed = split is not None and split.dim == ROUTED
    stored_as = m.expert_format if routed else Format.FP8 if m.fp8_block else Format.PLAIN
    block = fp8_block(m.fp8_block or 1)
    block_scale = "F32" if m.expert_format is Format.FP8 else "F8_E8M0"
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
        stored = None
        if split:
            parameter = split.parameter + "_scale" * (part != "weight")
            stored = replace(split, parameter=parameter, unit=units[split.axis])
        yield TensorSpec(f"{name}.{part}", dtype, shape, stored)


def hyper_connection(m: Decoder, name: str, mixes: int, scales: int) -> Iterator[TensorSpec]:
    yield TensorSpec(f"{name}_fn", "F32", (mixes, m.hc_mult * m.hidden_size))
    yield TensorSpec(f"{name}_base", "F32", (mixes,))
    yield TensorSpec(f"{name}_scale", "F32", (scales,))


def norm(name: str, size: int) -> TensorSpec:
    return TensorSpec(f"{name}.weight", "BF16", (size,))

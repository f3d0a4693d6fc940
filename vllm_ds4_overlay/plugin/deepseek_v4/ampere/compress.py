"""The compressor's kernel: it pools a group of tokens, normalises, rotates and stores the result.

Triton has no FP8 type below Ada and no FP4 one below Blackwell, so it encodes with integers.
"""

from typing import Any

from torch import Tensor
from torch.nn import Module
from vllm.models.deepseek_v4.compressor import CompressorMetadata, DeepseekCompressor
from vllm.triton_utils import tl, triton


@triton.jit
def _encode(
    x: tl.tensor, LARGEST: tl.constexpr, MANTISSA: tl.constexpr, LEAST: tl.constexpr
) -> tl.tensor:
    """The magnitude's code, saturated and rounded to even. 2 ** LEAST is the least normal value."""
    size = tl.minimum(tl.abs(x), LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    DROPPED: tl.constexpr = 23 - MANTISSA
    rounded = (bits + ((1 << (DROPPED - 1)) - 1) + ((bits >> DROPPED) & 1)) >> DROPPED
    # Adding this power of two rounds to the subnormals' step, which is then the lowest bit.
    STEP: tl.constexpr = LEAST + DROPPED
    subnormal = (size + 2.0**STEP).to(tl.int32, bitcast=True) - ((127 + STEP) << 23)
    return tl.where(size < 2.0**LEAST, subnormal, rounded - ((126 + LEAST) << MANTISSA))


@triton.jit
def encode_e4m3(x: tl.tensor) -> tl.tensor:
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (sign | tl.where(x != x, 0x7F, _encode(x, 448.0, 3, -6))).to(tl.uint8)


@triton.jit
def encode_e2m1(x: tl.tensor) -> tl.tensor:
    return (((x.to(tl.int32, bitcast=True) >> 28) & 0x8) | _encode(x, 6.0, 1, 0)).to(tl.uint8)


@triton.jit
def _scale_groups(groups: tl.tensor, LARGEST_BITS: tl.constexpr, FLOOR: tl.constexpr) -> tl.tuple:
    """Divides each row by the least power of two that makes it fit. Also returns those as E8M0."""
    size = tl.maximum(tl.max(tl.abs(groups), axis=1), FLOOR).to(tl.int32, bitcast=True)
    exponent = (size - LARGEST_BITS + 0x7FFFFF) >> 23
    inverse = ((127 - exponent) << 23).to(tl.float32, bitcast=True)
    return groups * inverse[:, None], (exponent + 127).to(tl.uint8)


@triton.jit(do_not_specialize=["table_stride"])
def _compress(
    states: tl.tensor,
    state_stride: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.tensor,
    requests: tl.tensor,
    state_slots: tl.tensor,
    positions: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    rope: tl.tensor,
    cache: tl.tensor,
    cache_stride: tl.tensor,
    slots: tl.tensor,
    WIDTH: tl.constexpr,
    RATIO: tl.constexpr,
    SPAN: tl.constexpr,
    STATE_BLOCK: tl.constexpr,
    STATE_ROW: tl.constexpr,
    CACHE_BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    position, slot = tl.load(positions + token), tl.load(slots + token)
    if (tl.load(state_slots + token) < 0) | (slot < 0) | ((position + 1) % RATIO != 0):
        return

    # A softmax over the span's tokens for each column, eight tokens at a time. A row of the state
    # holds values and then scores. Where groups overlap, each half of both serves one group.
    blocks = block_table + tl.load(requests + token).to(tl.int64) * table_stride
    columns = tl.arange(0, WIDTH)
    top = tl.full([WIDTH], float("-inf"), tl.float32)
    total, pooled = tl.zeros([WIDTH], tl.float32), tl.zeros([WIDTH], tl.float32)
    for first in range(0, SPAN, 8):
        offsets = first + tl.arange(0, 8)
        at = position + 1 - SPAN + offsets
        exists = at >= 0
        block = tl.load(blocks + at // STATE_BLOCK, mask=exists, other=0).to(tl.int64)
        rows = block * state_stride + at % STATE_BLOCK * STATE_ROW + offsets // RATIO * WIDTH
        cells = states + rows[:, None] + columns[None, :]
        values = tl.load(cells, mask=exists[:, None], other=0.0)
        scores = tl.load(cells + STATE_ROW // 2, mask=exists[:, None], other=float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, axis=0))
        shares, kept = tl.exp(scores - new_top[None, :]), tl.exp(top - new_top)
        total = total * kept + tl.sum(shares, axis=0)
        pooled = pooled * kept + tl.sum(shares * values, axis=0)
        top = new_top
    pooled = pooled / total
    pooled *= tl.rsqrt(tl.sum(pooled * pooled) / WIDTH + eps) * tl.load(weight + columns)

    # The last 32 pairs turn by the position of the group's first token.
    pairs = tl.arange(0, WIDTH // 2) - (WIDTH // 2 - 32)
    turns = rope + (position + 1 - RATIO) * 64 + pairs
    cos = tl.load(turns, mask=pairs >= 0, other=1.0)
    sin = tl.load(turns + 32, mask=pairs >= 0, other=0.0)
    even, odd = tl.split(tl.reshape(pooled, [WIDTH // 2, 2]))
    key = tl.interleave(even * cos - odd * sin, odd * cos + even * sin).to(tl.bfloat16)

    # A page holds its rows' values, and then its rows' scales.
    page, row = cache + slot // CACHE_BLOCK * cache_stride, slot % CACHE_BLOCK
    if WIDTH == 512:  # attention's: 448 values in FP8, the turned 64 in BF16, and 7 scales of 8
        scaled, scales = _scale_groups(tl.reshape(key.to(tl.float32), [8, 64]), 0x43E00000, 1e-4)
        record, groups = page + row * 576, tl.arange(0, 8)
        tl.store(record + columns, tl.reshape(encode_e4m3(scaled), [WIDTH]), mask=columns < 448)
        turned = (record + 448).to(tl.pointer_type(tl.bfloat16))
        tl.store(turned + (columns - 448), key, mask=columns >= 448)
        tl.store(page + CACHE_BLOCK * 576 + row * 8 + groups, tl.where(groups < 7, scales, 0))
    else:  # the indexer's: 128 values in MXFP4, the even ones in the low half of a byte
        scaled, scales = _scale_groups(tl.reshape(key.to(tl.float32), [4, 32]), 0x40C00000, 1e-37)
        low, high = tl.split(tl.reshape(encode_e2m1(scaled), [64, 2]))
        tl.store(page + row * 64 + tl.arange(0, 64), low | (high << 4))
        tl.store(page + CACHE_BLOCK * 64 + row * 4 + tl.arange(0, 4), scales)


def compress(
    states: Tensor,
    block_table: Tensor,
    requests: Tensor,
    state_slots: Tensor,
    positions: Tensor,
    weight: Tensor,
    eps: float,
    rope: Tensor,
    cache: Tensor,
    slots: Tensor,
    ratio: int,
) -> None:
    """Writes a key to `cache` for each token that ends a group of `ratio`."""
    width, state_row = len(weight), states.shape[2]
    assert states.stride()[1:] == (state_row, 1) and rope.shape[1] == rope.stride(0) == 64
    _compress[(len(state_slots),)](
        *(states, states.stride(0), block_table, block_table.stride(0), requests, state_slots),
        *(positions, weight, eps, rope, cache, cache.stride(0), slots),
        WIDTH=width,
        RATIO=ratio,
        SPAN=ratio * state_row // (2 * width),
        STATE_BLOCK=states.shape[1],
        STATE_ROW=state_row,
        CACHE_BLOCK=cache.shape[1],
    )


class AmpereCompressor(DeepseekCompressor):
    def _compress_norm_rope_store(
        self,
        state: CompressorMetadata,
        states: Tensor,
        _state_width: int,
        positions: Tensor,
        rotary_emb: Module,
        by_layer: dict[str, Any],
        _launch_options: object,
    ) -> None:
        compress(
            *(states, state.block_table, state.token_to_req_indices, state.slot_mapping, positions),
            *(self.norm.weight, self.rms_norm_eps, rotary_emb.get_buffer("cos_sin_cache")),
            self._static_forward_context[self.k_cache_prefix].kv_cache,
            by_layer[self.k_cache_prefix].slot_mapping,
            self.compress_ratio,
        )

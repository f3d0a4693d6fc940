"""The `fp8_ds_mla` cache. A page holds its rows' values, and then its rows' scales."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.reference.numerics import quantize_fp8, rms_normalize, rotate, scale_values
from vllm_ds4_overlay.reference.rules import FLASHINFER_HEADS, check_heads

_GROUPS, _GROUP = 7, 64  # the unrotated part of a row is FP8, with an E8M0 scale for each group
_FP8_BYTES = _GROUPS * _GROUP
_VALUE_BYTES = _FP8_BYTES + 64 * 2  # the rotated part stays bf16
_SCALE_BYTES = 8


def _pages(cache: Tensor, block: int) -> tuple[Tensor, Tensor]:
    flat, end = cache.view(len(cache), -1), block * _VALUE_BYTES
    scales = flat[:, end : end + block * _SCALE_BYTES].unflatten(1, (block, -1))
    return flat[:, :end].unflatten(1, (block, -1)), scales[..., :_GROUPS]


def read_rows(cache: Tensor, slots: Tensor) -> Tensor:
    block = cache.shape[1]
    values, scales = (part[slots // block, slots % block] for part in _pages(cache, block))
    groups = values[:, :_FP8_BYTES].view(torch.float8_e4m3fn).unflatten(1, (_GROUPS, _GROUP))
    unrotated = (groups.float() * scale_values(scales)[..., None]).flatten(1)
    return torch.cat([unrotated, values[:, _FP8_BYTES:].view(torch.bfloat16).float()], dim=1)


def write_rows(cache: Tensor, block: int, slots: Tensor, rows: Tensor) -> None:
    groups, scales = quantize_fp8(rows[:, :_FP8_BYTES].float().unflatten(1, (-1, _GROUP)), 1e-4)
    parts = [groups.flatten(1).view(torch.uint8), rows[:, _FP8_BYTES:].view(torch.uint8)]
    value_pages, scale_pages = _pages(cache, block)
    value_pages[slots // block, slots % block] = torch.cat(parts, dim=1)
    scale_pages[slots // block, slots % block] = scales.to(torch.float8_e8m0fnu).view(torch.uint8)


def rope_insert(
    kv: Tensor,
    cache: Tensor,
    slots: Tensor,
    positions: Tensor,
    table: Tensor,
    block: int,
    scale: Tensor | None,
    mxfp8: bool,
) -> None:
    if mxfp8 or scale is not None:
        raise Ds4Error("the simulator has only the fp8_ds_mla records of SM90 and SM120")
    live = (slots >= 0).nonzero().squeeze(1)
    write_rows(cache, block, slots[live], rotate(kv[live], positions[live], table).bfloat16())


def norm_rope_insert(
    q: Tensor,
    kv: Tensor,
    cache: Tensor,
    slots: Tensor,
    positions: Tensor,
    table: Tensor,
    heads: int,
    eps: float,
    block: int,
    normalize: bool = True,
    mxfp8: bool = False,
    rotate_query: bool = True,
    interleaved: bool = False,
) -> Tensor:
    """Caches the keys, and returns the queries padded to the attention kernel's head count."""
    check_heads("the fused insert", heads, tuple(n for n in FLASHINFER_HEADS if n >= q.shape[1]))
    if interleaved or not rotate_query:
        raise Ds4Error("the simulator has no attention kernel that rotates its own queries")
    rope_insert(kv, cache, slots, positions, table, block, None, mxfp8)
    padded = q.new_zeros(len(q), heads, q.shape[2])
    padded[:, : q.shape[1]] = rotate(rms_normalize(q, eps) if normalize else q, positions, table)
    return padded


def gather_keys(
    out: Tensor,
    k_cache: Tensor,
    seq_lens: Tensor,
    gather_lens: Tensor | None,
    block_table: Tensor,
    block_size: int,
    offset: int,
) -> None:
    """Each request's last `gather_lens` keys, or all of them."""
    counts = seq_lens if gather_lens is None else gather_lens
    for request, (stop, count) in enumerate(zip(seq_lens.tolist(), counts.tolist(), strict=True)):
        tokens = torch.arange(stop - count, stop)
        slots = block_table[request, tokens // block_size].long() * block_size + tokens % block_size
        out[request, offset : offset + count] = read_rows(k_cache, slots)


def save_states(*, state_cache: Tensor, slot_mapping: Tensor, **call: Any) -> None:
    """Keeps each token's projection and score until its compression window is full."""
    live = (slot_mapping >= 0).nonzero().squeeze(1)
    slots, block, width = slot_mapping[live], call["block_size"], call["kv"].shape[1]
    scores = call["score"][live] + call["ape"][call["positions"][live] % call["compress_ratio"]]
    for start, values in ((0, call["kv"][live]), (call["state_width"], scores)):
        state_cache[slots // block, slots % block, start : start + width] = values.float()


def zero_blocks(zeroer: Any, block_ids: list[int]) -> None:
    """vLLM lists each layer's cache as an address, a block stride and a page size, in words."""
    if zeroer._meta is None:
        return
    word = torch.int32.itemsize
    for address, stride, size in zip(*(part.tolist() for part in zeroer._meta[:3]), strict=True):
        for block in block_ids:
            ctypes.memset(address + block * stride * word, 0, size * word)

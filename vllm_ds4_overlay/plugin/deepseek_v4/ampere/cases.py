"""The self-test's inputs for each kernel, and how its output is read as rows of numbers.

Pages are padded and scattered, rows differ in length, and sizes lie on both sides of each switch
between a kernel's variants.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_ds4_overlay.reference import ampere, hyper_connections, kv_cache
from vllm_ds4_overlay.reference.numerics import dequantize_fp4, quantize_fp4

Kernel = Callable[..., Any]
_MHC = "vllm.model_executor.kernels.mhc.tilelang"
_POSITIONS, _PAGE_PADDING = 1024, 576
_MIXING = (1e-6, 1e-6, 1e-6, 2.0, 20)  # three epsilons, the gain of the post mix, and iterations


@dataclass(frozen=True)
class Shapes:
    heads: int
    padded_heads: int
    index_heads: int
    selected: int
    decode_rows: int  # of one request
    hidden: int
    streams: int


class _Inputs:
    """Makes the same random tensors for the kernel and for its reference."""

    def __init__(self) -> None:
        self._random = torch.Generator().manual_seed(0)
        angles = self.normal(_POSITIONS, 32) * 3
        self.rope = torch.cat([angles.cos(), angles.sin()], dim=1)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random)

    def below(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self._random, dtype=torch.int32)

    def order(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._random, dtype=torch.int32)

    def values(self, *shape: int) -> Tensor:
        """Neighbouring groups of 32 differ in size, so that a misplaced scale shows."""
        sizes = 2.0 ** self.below(3, *shape[:-1], shape[-1] // 32).repeat_interleave(32, dim=-1)
        return (self.normal(*shape) * sizes / 2).bfloat16()

    def records(self, pages: int, block: int) -> Tensor:
        cache = _pages(pages, block, 584)
        kv_cache.write_rows(
            cache, block, torch.arange(pages * block), self.values(pages * block, 512)
        )
        return cache

    def keys(self, pages: int) -> Tensor:
        cache, keys = _pages(pages, 64, 68), quantize_fp4(self.values(pages, 64, 128))
        for part, stored in zip(ampere.key_pages(cache), keys, strict=True):
            part.copy_(stored)
        return cache


def _pages(count: int, block: int, row: int, dtype: torch.dtype = torch.uint8) -> Tensor:
    padded = torch.zeros(count, block * row + _PAGE_PADDING, dtype=dtype)
    return padded[:, : block * row].unflatten(1, (block, row))


def _attention(call: Kernel, s: Shapes, make: _Inputs, tokens: int, block: int = 0) -> list[Tensor]:
    def keys(cache: Tensor, width: int, least: int) -> tuple[Tensor, ...]:
        counts = least + make.below(width + 1 - least, tokens)
        counts[0], counts[-1] = width, least
        slots = make.below(len(cache) * cache.shape[1], tokens, width)
        return cache, slots.masked_fill(torch.arange(width) >= counts[:, None], -1), counts

    window = keys(make.records(4, 64), 128, least=1)
    compressed = keys(make.records(256 // block, block), s.selected, 0) if block else (None,) * 3
    q, sinks = make.normal(tokens, s.padded_heads, 512).bfloat16(), 3 + make.normal(s.padded_heads)
    q[:, s.heads :], sinks[s.heads :] = 0, -torch.inf
    positions, out = make.below(_POSITIONS, tokens).long(), torch.zeros_like(q)
    call(q, *window, *compressed, sinks, 512**-0.5, positions, make.rope, out, v4_records=True)
    return list(out[:, : s.heads].split([448, 64], dim=-1))


def _insert(call: Kernel, s: Shapes, make: _Inputs) -> list[Tensor]:
    cache, slots = _pages(2, 64, 584), make.order(128)[:9].long()
    q, kv, positions = make.values(9, s.heads, 512), make.values(9, 512), make.below(_POSITIONS, 9)
    q = call(q, kv, cache.flatten(1), slots, positions.long(), make.rope, s.padded_heads, 1e-6, 64)
    return [q, kv_cache.read_rows(cache, slots)]


def _compress(call: Kernel, s: Shapes, make: _Inputs, ratio: int, width: int) -> list[Tensor]:
    halves, block = (2, 4) if ratio == 4 else (1, 8)
    blocks, page = 3 * ratio // block, 256 // ratio
    states = _pages(2 * blocks, block, 2 * halves * width, torch.float32)
    states.copy_(make.normal(*states.shape))
    # Three tokens end a group. The fourth does not, and the last is padding.
    positions = torch.tensor([1, 2, 3, 3, 2]) * ratio - torch.tensor([1, 1, 1, 2, 1])
    requests, state_slots = torch.tensor([0, 1, 0, 1, 0]).int(), torch.tensor([0, 0, 0, 0, -1])
    cache, slots = _pages(4, page, 584 if width == 512 else 68), make.order(4 * page)[:5].long()
    call(
        *(states, make.order(2 * blocks).view(2, -1), requests, state_slots, positions),
        *((1 + make.normal(width) / 4).bfloat16(), 1e-6, make.rope, cache, slots, ratio),
    )
    if width == 512:
        return list(kv_cache.read_rows(cache, slots).split([448, 64], dim=-1))
    return [
        dequantize_fp4(*(part[slots // page, slots % page] for part in ampere.key_pages(cache)))
    ]


def _query(call: Kernel, s: Shapes, make: _Inputs) -> list[Tensor]:
    query, weights = make.values(5, s.index_heads, 128), make.normal(5, s.index_heads).bfloat16()
    *stored, weights = call(make.below(_POSITIONS, 5).long(), query, make.rope, weights, 0.011)
    return [dequantize_fp4(*stored), weights]


def _gather(call: Kernel, s: Shapes, make: _Inputs) -> list[Tensor]:
    values, scales = (torch.zeros(200, size, dtype=torch.uint8) for size in (64, 4))
    call(make.keys(6), values, scales, make.order(6).view(2, 3), torch.tensor([0, 130, 200]).int())
    return [dequantize_fp4(values, scales)]


def _logits(call: Kernel, s: Shapes, make: _Inputs, paged: bool, group: int = 1) -> list[Tensor]:
    each, width = group if group > 1 else s.decode_rows, 700
    queries = quantize_fp4(make.values(2 * each, s.index_heads, 128))
    weights, cache = make.normal(2 * each, s.index_heads), make.keys(22)
    counts = (torch.tensor([width, 70])[:, None] - torch.arange(each).flip(0)).flatten().int()
    if paged:
        table = make.order(22).view(2, -1).repeat_interleave(each, dim=0)
        logits = call(*queries, cache, weights, counts, table, 1, width, group=group)
    else:
        keys = [part.flatten(0, 1).contiguous() for part in ampere.key_pages(cache)]
        starts = torch.tensor([0, width]).int().repeat_interleave(each)
        logits = call(*queries, *keys, weights, starts, starts + counts, width)
    return [logits.masked_fill(torch.arange(width) >= counts[:, None], 0)]


def _top_k(call: Kernel, s: Shapes, make: _Inputs, width: int, decode: bool) -> list[Tensor]:
    logits, out = make.normal(3, width), torch.zeros(3, s.selected, dtype=torch.int32)
    counts = torch.tensor([width, width // 2 + 1, 3]).int()
    if decode:
        call(logits, counts, out)
    else:
        call(logits, torch.zeros_like(counts), counts, out, 3, width, 1, s.selected)
    chosen = torch.zeros(3, width + 1).scatter_add(
        1, out.long().clamp(-1, width - 1) + 1, torch.ones(out.shape)
    )
    return [chosen[:, 1:]]


def _mixing(call: Kernel, s: Shapes, make: _Inputs, tokens: int, step: str) -> list[Tensor]:
    n, hidden = s.streams, s.hidden
    mixes = n if step == "head" else n * (n + 2)
    x, residual = make.normal(tokens, hidden).bfloat16(), make.normal(tokens, n, hidden).bfloat16()
    fn, base = make.normal(mixes, n * hidden) / (n * hidden) ** 0.5, make.normal(mixes) / 3
    before = (x, residual, make.normal(tokens, n, 1), make.normal(tokens, n, n).softmax(-1))
    pre = (fn, 0.7 + make.normal(3) / 10, base, *_MIXING)
    norm = {"norm_weight": (1 + make.normal(hidden) / 4).bfloat16(), "norm_eps": 1e-6}
    if step == "first":
        results = call(x, *pre, fn_broadcast=fn.view(mixes, n, hidden).sum(1), **norm)
    elif step == "pre":
        results = call(residual, *pre, **norm)
    elif step == "post and pre":
        results = call(*before, *pre, n_splits=1, tile_n=1, **norm)
    elif step == "post":
        results = [call(*before)]
    else:
        results = [call(residual, fn, torch.tensor([0.7]), base, 1e-6, 1e-6)]
    return [result.flatten(1) for result in results]


@dataclass(frozen=True)
class Case:
    kernel: str  # as `module:name`
    reference: Kernel
    exercise: Callable[..., list[Tensor]]
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return ", ".join(f"{key} {value}" for key, value in self.options.items()) or "its only case"

    def arises_at(self, shapes: Shapes) -> bool:
        """The rows of one request are scored as a group, where they fit into a block."""
        group = self.options.get("group", 1)
        return group <= shapes.decode_rows and group * shapes.index_heads <= ampere.MOST_QUERIES

    def run(self, call: Kernel, shapes: Shapes) -> list[Tensor]:
        return self.exercise(call, shapes, _Inputs(), **self.options)


def _of_port(reference: Kernel, exercise: Callable[..., list[Tensor]], **options: object) -> Case:
    kernel = next(name for name, stand_in in ampere.STAND_INS.items() if stand_in is reference)
    return Case(kernel, reference, exercise, options)


_of_ours = partial(Case, f"{__package__}.compress:compress", ampere.compress, _compress)
CASES = (
    # A few tokens are each spread over several blocks and merged, and many are not.
    *(
        _of_port(ampere.sparse_mla, _attention, tokens=tokens, block=block)
        for tokens, block in ((3, 0), (3, 64), (3, 2), (150, 0), (150, 64))
    ),
    Case(
        "torch:ops._C.fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert",
        kv_cache.norm_rope_insert,
        _insert,
    ),
    *(_of_ours({"ratio": r, "width": w}) for r, w in ((4, 512), (128, 512), (4, 128))),
    _of_port(ampere.quantize_query, _query),
    _of_port(ampere.gather_keys, _gather),
    _of_port(ampere.ragged_logits, _logits, paged=False),
    *(_of_port(ampere.paged_logits, _logits, paged=True, group=g) for g in (1, 2, 3, 4)),
    *(_of_port(ampere.decode_top_k, _top_k, width=w, decode=True) for w in (4096, 40_000)),
    _of_port(ampere.prefill_top_k, _top_k, width=4096, decode=False),
    *(
        Case(f"{_MHC}:{kernel}", reference, _mixing, {"tokens": tokens, "step": step})
        for kernel, reference, step, sizes in (
            (
                "mhc_pre_broadcast_tilelang",
                hyper_connections.broadcast_pre,
                "first",
                (3, 130, 1025),
            ),
            ("mhc_pre_tilelang", hyper_connections.pre, "pre", (3,)),
            (
                "mhc_fused_post_pre_tilelang",
                hyper_connections.post_pre,
                "post and pre",
                (3, 12, 130, 1025),
            ),
            ("mhc_post_tilelang", hyper_connections.post, "post", (3,)),
            ("hc_head_fused_kernel_tilelang", hyper_connections.head, "head", (3,)),
        )
        for tokens in sizes
    ),
)

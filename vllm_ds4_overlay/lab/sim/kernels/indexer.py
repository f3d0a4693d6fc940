"""The indexer, which picks the compressed keys that each token attends to."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context

from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.base.units import ceil_div
from vllm_ds4_overlay.reference.numerics import quantize_fp8, rotate


def quantize_query(
    positions: Tensor,
    query: Tensor,
    table: Tensor,
    weights: Tensor,
    softmax_scale: float,
    head_scale: float,
    use_fp4: bool = False,
    weights_out_dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    if use_fp4 or weights_out_dtype != torch.float32:
        raise Ds4Error("the simulator has no FP4 indexer cache")
    values, scales = quantize_fp8(rotate(query, positions, table).bfloat16().float(), 1e-4)
    return values, weights.float() * scales * (softmax_scale * head_scale)


def select_keys(indexer: Any, hidden: Tensor, query: Tensor, _: Any, weights: Tensor) -> Tensor:
    chosen, metadata = indexer.topk_indices_buffer, get_forward_context().attn_metadata
    if not isinstance(metadata, dict):  # a profiling run
        return chosen
    chosen[: len(hidden)] = -1
    cache, width = indexer.k_cache.kv_cache, query.shape[-1]
    block = cache.shape[1]
    for token, blocks, count in _candidates(metadata[indexer.k_cache.prefix]):
        if count == 0:
            continue
        # A page holds its FP8 keys, and then an FP32 scale for each.
        pages = cache[blocks[: ceil_div(count, block)].long()].flatten(1)
        keys = pages[:, : block * width].reshape(-1, width).view(torch.float8_e4m3fn)[:count]
        scales = pages[:, block * width :].flatten().view(torch.float32)[:count]
        scores = weights[token] @ (query[token].float() @ keys.float().T).relu() * scales
        if indexer.candidate_blocks is not None:
            scores = _two_levels(indexer, indexer.candidate_blocks[token], scores)
        best = scores.topk(min(int((scores != -torch.inf).sum()), indexer.topk_tokens)).indices
        chosen[token, : len(best)] = best
    return chosen


def _two_levels(indexer: Any, candidates: Tensor, scores: Tensor) -> Tensor:
    """One indexer names a token's best blocks, and its newest. Later ones keep to those."""
    size = indexer.candidate_block_size
    if not indexer.candidate_write:
        is_named = torch.isin(torch.arange(len(scores)) // size, candidates)
        return scores.where(is_named, -torch.inf)
    best = torch.stack([block.max() for block in scores.split(size)])
    best[-1] = torch.inf
    named = best.topk(min(len(best), len(candidates))).indices
    candidates.fill_(-1)[: len(named)] = named
    return scores


def _candidates(metadata: Any) -> Iterator[tuple[int, Tensor, int]]:
    """Each token, with its request's blocks and the number of keys that it may choose from."""
    if metadata.num_decodes:
        counts = metadata.decode.seq_lens.flatten().tolist()
        if len(counts) != metadata.num_decode_tokens:
            raise Ds4Error("the simulator does not model ragged speculative batches")
        per_row = len(counts) // len(metadata.decode.seq_lens)
        for token, count in enumerate(counts):
            yield token, metadata.decode.block_table[token // per_row], count
    for chunk in metadata.prefill.chunks if metadata.num_prefills else ():
        if not chunk.skip_kv_gather:  # if it is set, the kernel reads the last keys that it copied
            block_table = chunk.block_table
        starts = chunk.cu_seqlen_ks
        requests = torch.bucketize(starts, chunk.local_cu_seq_lens[1:-1], right=True)
        for row, count in enumerate((chunk.cu_seqlen_ke - starts).tolist()):
            yield chunk.token_start + row, block_table[requests[row]], count


def to_slots(
    chosen: Tensor, requests: Tensor, block_table: Tensor, block: int, is_valid: Tensor
) -> tuple[Tensor, Tensor]:
    """From a request's own key numbers to slots of the cache, and how many each token has."""
    tokens, real = len(chosen), chosen >= 0
    blocks = block_table[requests[:tokens, None], chosen.clamp(min=0) // block]
    slots = torch.where(real, blocks * block + chosen % block, -1)
    return slots, (real.sum(1) * is_valid[:tokens]).int()

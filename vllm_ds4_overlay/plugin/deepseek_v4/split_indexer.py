"""Splits the indexer's prefill over the ranks, each of which would otherwise score every token.

Every rank still writes all keys. It scores a run of the step's rows, and the ranks then gather the
keys that each row selected. vLLM's metadata for the step carries the split, and the layers that
gather are the ones that apply it, so no layer can meet the one without the other.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerMetadata
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerPrefillChunkMetadata as Chunk

from vllm_ds4_overlay.sharding.rows import split_rows

# What the gather costs, as the number of keys that could be scored in that time. A key takes 20 to
# 45 ps, and a row's 2 KiB take 100 to 170 ns over PCIe or RoCE. These are estimates, not timings.
GATHER_KEYS_PER_ROW, GATHER_KEYS_PER_CALL = 4096, 1 << 21
_LENGTHS, _SPLIT = "ds4_lengths", "ds4_split"


@dataclass(frozen=True)
class _Split:
    counts: list[int]  # of each rank's rows
    own: slice
    whole: slice


def note_lengths(metadata: DeepseekV32IndexerMetadata, batch: CommonAttentionMetadata) -> None:
    """Keeps where each prefilled request ends and how many rows it has, as the host knows them."""
    if metadata.num_prefills and batch.seq_lens_cpu_upper_bound is not None:  # exact for prefills
        requests = slice(metadata.num_decodes, metadata.num_decodes + metadata.num_prefills)
        rows = np.diff(batch.query_start_loc_cpu.numpy())[requests]
        setattr(metadata, _LENGTHS, (batch.seq_lens_cpu_upper_bound.numpy()[requests].copy(), rows))


def share_work(
    attention: torch.nn.Module, indexer: SparseAttnIndexer, scorers: Sequence[bool]
) -> None:
    """`scorers` tells for each rank whether it has an indexer. The others only join the gather."""
    if scorers[get_tp_group().rank_in_group]:
        indexer.forward = partial(_score_own_rows, indexer.forward, indexer, scorers)
    else:
        # As in vLLM's attention, this runs between the CUDA graphs of a prefill.
        join = eager_break_during_capture(partial(_gather, indexer, scorers))
        attention.register_forward_pre_hook(lambda *_: join())


def _score_own_rows(
    forward: Callable[..., torch.Tensor],
    indexer: SparseAttnIndexer,
    scorers: Sequence[bool],
    *inputs: object,
) -> torch.Tensor:
    _narrow(indexer, scorers)
    selected = forward(*inputs)
    _gather(indexer, scorers)
    return selected


def _narrow(indexer: SparseAttnIndexer, scorers: Sequence[bool]) -> _Split | None:
    """The step's first layer cuts the metadata down to this rank's rows, for all the layers."""
    by_layer = get_forward_context().attn_metadata
    # A profiling run has no metadata, and a graph could not follow a later step's split.
    if not isinstance(by_layer, dict) or torch.cuda.is_current_stream_capturing():
        return None
    metadata: DeepseekV32IndexerMetadata = by_layer[indexer.k_cache.prefix]
    if (lengths := vars(metadata).pop(_LENGTHS, None)) and metadata.prefill:
        positions = np.concatenate(
            [np.arange(end - rows, end) for end, rows in zip(*lengths, strict=True)]
        )
        keys = (positions + 1) // indexer.compress_ratio
        cost = GATHER_KEYS_PER_ROW * len(keys) + GATHER_KEYS_PER_CALL
        # With no more keys than it selects, vLLM does not call the indexer at all.
        if keys.sum() > cost and keys.max() > indexer.topk_tokens:
            counts, first = split_rows(keys, scorers), metadata.num_decode_tokens
            start = first + sum(counts[: (rank := get_tp_group().rank_in_group)])
            own = slice(start, start + counts[rank])
            metadata.prefill.chunks = list(_own_chunks(metadata.prefill.chunks, own))
            setattr(metadata, _SPLIT, _Split(counts, own, slice(first, first + len(keys))))
    return getattr(metadata, _SPLIT, None)


def _own_chunks(chunks: Sequence[Chunk], own: slice) -> Iterator[Chunk]:
    """Chunks of the same requests share one copy of their keys, which the first one makes."""
    copied = None
    for chunk in chunks:
        start, end = max(chunk.token_start, own.start), min(chunk.token_end, own.stop)
        if start < end:
            rows = slice(start - chunk.token_start, end - chunk.token_start)
            yield replace(
                chunk,
                token_start=start,
                token_end=end,
                cu_seqlen_ks=chunk.cu_seqlen_ks[rows],
                cu_seqlen_ke=chunk.cu_seqlen_ke[rows],
                skip_kv_gather=chunk.req_start == copied,
            )
            copied = chunk.req_start


def _gather(indexer: SparseAttnIndexer, scorers: Sequence[bool]) -> None:
    if split := _narrow(indexer, scorers):
        selected = indexer.topk_indices_buffer
        selected[split.whole] = get_tp_group().all_gatherv(selected[split.own], sizes=split.counts)

"""A vLLM worker extension that splits every prefill of the indexer, and repeats it unsplit."""

import json
import os
from functools import partial

import torch


class IndexerProbe:
    def init_worker_extension(self):
        from vllm.v1.attention.backends.mla.indexer import (
            DeepseekV32IndexerMetadataBuilder as Builder,
        )

        from vllm_ds4_overlay.plugin.deepseek_v4 import split_indexer

        split_indexer.GATHER_KEYS_PER_ROW = split_indexer.GATHER_KEYS_PER_CALL = 0
        # Few logits at a time, so that a short prompt falls into chunks as a long one does.
        chunks = Builder._split_indexer_prefill_chunks
        Builder._split_indexer_prefill_chunks = staticmethod(
            lambda keys, rows, workspace, _, **more: chunks(keys, rows, workspace, 3072, **more)
        )
        split_indexer._score_own_rows = partial(_compare, self, split_indexer._score_own_rows)


def _compare(worker, split, forward, indexer, scorers, *inputs):
    from vllm.forward_context import get_forward_context

    by_layer = get_forward_context().attn_metadata
    prefill = by_layer and by_layer[indexer.k_cache.prefix].prefill
    if not prefill:
        return split(forward, indexer, scorers, *inputs)
    whole, rows = (
        vars(by_layer[indexer.k_cache.prefix]).setdefault("whole", prefill.chunks),
        len(inputs[0]),
    )
    selected, own = split(forward, indexer, scorers, *inputs)[:rows].clone(), prefill.chunks
    prefill.chunks = whole
    unsplit, prefill.chunks = forward(*inputs)[:rows].clone(), own
    indexer.topk_indices_buffer[:rows] = selected
    record = {
        "rank": worker.rank,
        "equal": torch.equal(selected, unsplit),
        "selects": bool((unsplit.max(1).values >= unsplit.shape[1]).any()),
        "scored": [
            sum(int((c.cu_seqlen_ke - c.cu_seqlen_ks).sum()) for c in s) for s in (own, whole)
        ],
        "requests": len({chunk.req_start for chunk in whole}),
        "chunks": len(whole),
    }
    with open(os.environ["INDEXER_CALLS"], "a") as file:  # noqa: PTH123
        file.write(json.dumps(record) + "\n")
    return indexer.topk_indices_buffer

"""A worker extension for `vllm-ds4 demo --real`, which shows what the indexer selected."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.v1.core.sched.output import SchedulerOutput

from vllm_ds4_overlay.plugin.deepseek_v4 import split_indexer
from vllm_ds4_overlay.sharding.rows import split_rows


class IndexerRecorder:
    """Splits every prefill in which the indexer selects. A server splits only far longer ones.

    Each step of a lone request that has more keys than the indexer keeps adds a line to this rank's
    `selected-RANK.jsonl` in TMPDIR. No Python runs inside a CUDA graph, so the keys are read after
    the step, and are those of the last layer.
    """

    def init_worker_extension(self: Any) -> None:
        execute, shares = self.execute_model, list[int]()

        def noting_shares(costs: np.ndarray, takers: Sequence[bool]) -> list[int]:
            shares[:] = counts = split_rows(costs, takers)
            return counts

        def recording(step: SchedulerOutput) -> object:
            shares.clear()
            output = execute(step)
            if len(step.num_scheduled_tokens) == 1:
                _record(self, step, shares)
            return output

        split_indexer.GATHER_KEYS_PER_ROW = split_indexer.GATHER_KEYS_PER_CALL = 0
        split_indexer.split_rows = noting_shares
        self.execute_model = recording


def _record(worker: Any, step: SchedulerOutput, shares: list[int]) -> None:
    indexer = next(m for m in worker.get_model().modules() if isinstance(m, SparseAttnIndexer))
    new = [request.num_computed_tokens for request in step.scheduled_new_reqs]
    (start,) = new or step.scheduled_cached_reqs.num_computed_tokens
    rows = step.total_num_scheduled_tokens
    if (start + rows) // indexer.compress_ratio > indexer.topk_tokens:
        keys = indexer.topk_indices_buffer[:rows].tolist()
        with Path(tempfile.gettempdir(), f"selected-{worker.rank}.jsonl").open("a") as file:
            print(json.dumps({"start": start, "shares": shares, "keys": keys}), file=file)

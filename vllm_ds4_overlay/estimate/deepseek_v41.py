"""DeepSeek V4.1's memory on SM90 and SM120: its KV caches, its tables and its weights' copies."""

from collections.abc import Iterator

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.base.units import MIB, ceil_div
from vllm_ds4_overlay.estimate import workspaces
from vllm_ds4_overlay.estimate.kv_cache import CachePolicy, LayerCache, key_bytes, record_bytes
from vllm_ds4_overlay.hardware.cards import Capability
from vllm_ds4_overlay.models.deepseek_v41.model import TABLE, TOWER_MATRICES, DeepseekV41
from vllm_ds4_overlay.policy.deepseek_v41 import BLOCK_SIZE, HOPPER
from vllm_ds4_overlay.sharding.shards import split_blocks
from vllm_ds4_overlay.sharding.tensors import TensorSpec

_WINDOW_BLOCK_SIZE = 32
_RING_ROWS = 8  # of a compressor's unfinished pair, with room for six drafted tokens
# Fitted to whole rehearsals: what the decoder's terms leave over, and a prefill's peak. On SM90 the
# loaded weights take more at TP3 than at TP 4 or 5, for a reason that is not known.
_REST_BYTES, _MORE_BYTES_AT_TP3_ON_SM90 = 630 * MIB, 860 * MIB
_PEAK_BYTES, _PEAK_ROWS_PER_TOKEN = 512 * MIB, 29


def resident_share(m: DeepseekV41, spec: TensorSpec, tp: int, chip: Capability) -> float:
    if TABLE in spec.name:
        return 0
    if spec.layer is None and any(part in spec.name for part in TOWER_MATRICES):
        return 1 if m.tower.n_heads % tp else 1 / tp
    if spec.dtype == "F8_E4M3" and chip <= HOPPER and (tp > 1 or chip < HOPPER):
        # These chips multiply in BF16, and keep the FP8 beside that for small steps.
        return 2 if ".wo_a." in spec.name else 3
    return spec.row_copies


def host_tables(m: DeepseekV41, tp: int, layers: range) -> list[list[int]]:
    """The heads' rows differ by a few hundred in 16 million, and count as equal here."""
    tables = [spec for spec in m.target_tensors if TABLE in spec.name and spec.layer in layers]
    heads = max(m.engram.heads, 1)
    return [
        [t.nbytes * shard.length // heads for t in tables] for shard in split_blocks(heads, 1, tp)
    ]


def kv_caches(m: DeepseekV41, draft_stages: int, chip: Capability) -> Iterator[LayerCache]:
    """Every layer has a window, and only the sources have more."""
    entry, key = record_bytes(m), key_bytes(m)
    window, whole = CachePolicy(_WINDOW_BLOCK_SIZE, m.sliding_window), CachePolicy(BLOCK_SIZE, None)
    for layer in range(m.layers + draft_stages):
        yield LayerCache.aligned(layer, window, _WINDOW_BLOCK_SIZE * entry)
    for layer in m.kv_sources:
        ratio = m.compress_ratios[layer]
        for size in (entry, key):
            yield LayerCache.aligned(layer, whole, BLOCK_SIZE // ratio * size)
        if ratio > 1:  # a value and a score in FP32
            ring = CachePolicy(_RING_ROWS, None, is_ring=True)
            yield LayerCache(layer, ring, _RING_ROWS * 2 * m.head_dim * 4)


def buffer_bytes(m: DeepseekV41, layers: range, draft: Draft | None, max_batched: int) -> int:
    """The decoder's, and the candidates of each token."""
    candidates = 4 * m.candidate_blocks * max_batched
    return workspaces.buffer_bytes(m, layers, draft, max_batched) + candidates


def stage_starts(m: DeepseekV41) -> tuple[int, ...]:
    """Only FlashMLA can pass a shared cache on to the next stage, and not beside a draft."""
    return (*range(min(m.kv_sources)), *m.kv_sources)


class DeepseekV41Workspaces(workspaces.Workspaces):
    TOKENS_PER_KEY = 1
    model: DeepseekV41

    @property
    def allocated_peak_bytes(self) -> int:
        rows = self.limits.max_batched * _PEAK_ROWS_PER_TOKEN * self._row_bytes
        return max(super().allocated_peak_bytes, _PEAK_BYTES + rows)

    def _model_bytes(self) -> int:
        is_more = self.chip == HOPPER and self.plan.parallel.tp == 3
        rest = _REST_BYTES + _MORE_BYTES_AT_TP3_ON_SM90 * is_more
        return super()._model_bytes() + self._staged_rows_bytes() + rest

    def _staged_rows_bytes(self) -> int:
        """Each table's rows for this rank's hash heads, in BF16."""
        engram = self.model.engram
        tables = sum(layer in self.layers for layer, _ in engram.rows)
        heads = ceil_div(engram.heads, self.plan.parallel.tp)
        return tables * self.limits.max_batched * heads * engram.head_dim * 2

"""The table of how each architecture uses memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.estimate import deepseek_v4, deepseek_v41
from vllm_ds4_overlay.estimate.kv_cache import LayerCache
from vllm_ds4_overlay.estimate.workspaces import Workspaces, buffer_bytes
from vllm_ds4_overlay.hardware.cards import Capability
from vllm_ds4_overlay.models.base import Architecture, Model
from vllm_ds4_overlay.models.deepseek_v4.model import DeepseekV4
from vllm_ds4_overlay.models.deepseek_v41.model import DeepseekV41
from vllm_ds4_overlay.sharding.tensors import TensorSpec


@dataclass(frozen=True)
class MemoryRules[M: Model]:
    workspaces: Callable[..., Workspaces]
    kv_caches: Callable[[M, int, Capability], Iterator[LayerCache]]  # with so many draft stages
    # The tensors that these layers, and a draft beside them, make for a batch of so many tokens.
    buffer_bytes: Callable[[M, range, Draft | None, int], int]
    # At a TP, the bytes on a GPU for each stored byte that the plan gives its rank.
    resident_share: Callable[[M, TensorSpec, int, Capability], float]
    # For each rank of a TP, the bytes of each tensor of these layers that stays in host memory.
    host_tables: Callable[[M, int, range], list[list[int]]] = lambda m, tp, layers: [[]] * tp
    # The layers at which a pipeline stage may begin; None is anywhere.
    stage_starts: Callable[[M], tuple[int, ...] | None] = lambda m: None


MEMORY_RULES: dict[Architecture, MemoryRules[Any]] = {
    DeepseekV4: MemoryRules(
        deepseek_v4.DeepseekV4Workspaces,
        deepseek_v4.kv_caches,
        buffer_bytes,
        deepseek_v4.resident_share,
    ),
    DeepseekV41: MemoryRules(
        deepseek_v41.DeepseekV41Workspaces,
        deepseek_v41.kv_caches,
        deepseek_v41.buffer_bytes,
        deepseek_v41.resident_share,
        deepseek_v41.host_tables,
        deepseek_v41.stage_starts,
    ),
}

"""DeepSeek V4's memory: its KV caches, and the weights that the Ampere path widens."""

from collections.abc import Iterator

from vllm_ds4_overlay.estimate.kv_cache import CachePolicy, LayerCache, key_bytes, record_bytes
from vllm_ds4_overlay.estimate.workspaces import WINDOW_BLOCK_SIZE, Workspaces
from vllm_ds4_overlay.hardware.backends import is_ampere_or_ada
from vllm_ds4_overlay.hardware.cards import Capability
from vllm_ds4_overlay.models.deepseek_v4.config import INDEXED_RATIO
from vllm_ds4_overlay.models.deepseek_v4.model import BLOCK_SIZE, DeepseekV4
from vllm_ds4_overlay.sharding.tensors import DTYPE_BYTES, TensorSpec

_STATE_BLOCK_SIZES = {4: 4, 128: 8}  # of a compressor's unfinished sums, by ratio


def resident_share(m: DeepseekV4, spec: TensorSpec, tp: int, chip: Capability) -> float:
    """The Ampere path widens a `wo_a` of several groups, and Marlin has a scale for each row."""
    if not (m.fp8_block and is_ampere_or_ada(chip)) or spec.experts:
        return 1
    is_scale = spec.name.endswith(".scale")
    if ".wo_a." in spec.name and m.o_groups > tp:
        return 0 if is_scale else 2
    return m.fp8_block * 2 / DTYPE_BYTES[spec.dtype] if is_scale else 1


def kv_caches(m: DeepseekV4, draft_stages: int, chip: Capability) -> Iterator[LayerCache]:
    for layer, ratio in enumerate([*m.compress_ratios, *[0] * draft_stages]):
        for policy, page in _caches(m, ratio, chip):
            yield LayerCache.aligned(layer, policy, page)


def _caches(m: DeepseekV4, ratio: int, chip: Capability) -> Iterator[tuple[CachePolicy, int]]:
    entry, tokens = record_bytes(m), WINDOW_BLOCK_SIZE
    yield CachePolicy(tokens, m.sliding_window), tokens * entry
    if not ratio:
        return
    compressors, overlap = [(m.head_dim, entry)], 1
    if ratio == INDEXED_RATIO:
        compressors.append((m.index_head_dim, key_bytes(m, is_ampere_or_ada(chip))))
        overlap = 2
    for width, size in compressors:
        yield CachePolicy(BLOCK_SIZE, None), BLOCK_SIZE // ratio * size
        tokens = _STATE_BLOCK_SIZES[ratio]  # each keeps a value and a score in FP32
        yield CachePolicy(tokens, overlap * ratio), tokens * 2 * overlap * width * 4


class DeepseekV4Workspaces(Workspaces):
    TOKENS_PER_KEY, MXFP4_KEYS_ON_AMPERE = 4, True

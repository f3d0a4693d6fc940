"""DeepSeek V4's KV caches, in the format fp8_ds_mla, and the workspaces of its kernels."""

from collections.abc import Iterator

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.base.units import KIB, MIB, ceil_div, round_up
from vllm_ds4_overlay.estimate.kv_cache import CachePolicy, LayerCache
from vllm_ds4_overlay.estimate.workspaces import Workspaces
from vllm_ds4_overlay.hardware.backends import attention_on, is_ampere_or_ada
from vllm_ds4_overlay.hardware.cards import Capability
from vllm_ds4_overlay.models.deepseek_v4.config import INDEXED_RATIO
from vllm_ds4_overlay.models.deepseek_v4.model import DeepseekV4
from vllm_ds4_overlay.sharding.plan import HEADS, VOCAB
from vllm_ds4_overlay.sharding.tensors import DTYPE_BYTES, TensorSpec

_WINDOW_BLOCK_SIZE = 64
_STATE_BLOCK_SIZES = {4: 4, 128: 8}  # of a compressor's unfinished sums, by ratio
_PAGE_ALIGNMENT = 576
_FEWEST_HEADS = {"FLASHMLA": 64, "FLASHINFER": 8, "AMPERE": 16}
_PREFILL_LOGITS_BYTES = 512 * MIB  # the indexer scores a prompt in chunks of this size
_PROMPT_LOGPROB_ROWS = 1024
# Fitted: small tensors, repacked scales, and the allocator's rounding.
_REST_BYTES, _REST_BYTES_PER_LAYER, _REST_BYTES_OF_DSPARK = 32 * MIB, MIB // 2, 72 * MIB


def resident_share(m: DeepseekV4, spec: TensorSpec, tp: int, chip: Capability) -> float:
    """The Ampere path widens a `wo_a` of several groups, and Marlin has a scale for each row."""
    if not (m.fp8_block and is_ampere_or_ada(chip)) or spec.experts:
        return 1
    is_scale = spec.name.endswith(".scale")
    if ".wo_a." in spec.name and m.o_groups > tp:
        return 0 if is_scale else 2
    return m.fp8_block * 2 / DTYPE_BYTES[spec.dtype] if is_scale else 1


def _key_bytes(m: DeepseekV4, chip: Capability) -> int:
    """Of the indexer: FP8 with an FP32 scale for every 128, or MXFP4 on the Ampere path."""
    return m.index_head_dim // (2 if is_ampere_or_ada(chip) else 1) + m.index_head_dim // 32


def kv_caches(m: DeepseekV4, draft_stages: int, chip: Capability) -> Iterator[LayerCache]:
    for layer, ratio in enumerate([*m.compress_ratios, *[0] * draft_stages]):
        for policy, page in _caches(m, ratio, chip):
            yield LayerCache(layer, policy, round_up(page, _PAGE_ALIGNMENT))


def _caches(m: DeepseekV4, ratio: int, chip: Capability) -> Iterator[tuple[CachePolicy, int]]:
    # FP8 with a scale byte for every 64 values (and one spare), and the RoPE part in BF16.
    entry = m.head_dim + m.qk_rope_head_dim + m.head_dim // 64
    yield CachePolicy(_WINDOW_BLOCK_SIZE, m.sliding_window), _WINDOW_BLOCK_SIZE * entry
    if not ratio:
        return
    compressors, overlap = [(m.head_dim, entry)], 1
    if ratio == INDEXED_RATIO:
        compressors.append((m.index_head_dim, _key_bytes(m, chip)))
        overlap = 2
    for width, size in compressors:
        yield CachePolicy(m.BLOCK_SIZE, None), m.BLOCK_SIZE // ratio * size
        tokens = _STATE_BLOCK_SIZES[ratio]  # each keeps a value and a score in FP32
        yield CachePolicy(tokens, overlap * ratio), tokens * 2 * overlap * width * 4


class DeepseekV4Workspaces(Workspaces):
    model: DeepseekV4

    @property
    def allocated_peak_bytes(self) -> int:
        """Fitted."""
        rows = 13.6 if self._draft is Draft.DSPARK else 9
        tensors = self.limits.max_batched * (rows * self._row_bytes + 2 * self._query_bytes)
        logits = self._indexer_logits_bytes(self.limits.decode_tokens)
        return max(int(tensors) + max(_PREFILL_LOGITS_BYTES, logits), self._sampling_peak_bytes())

    @property
    def peak_bytes(self) -> int:
        limits, plan = self.limits, self.footprint.plan
        residual = self.model.hc_mult * self._row_bytes
        per_token = 17 * self._row_bytes + 3 * self._query_bytes  # fitted
        if not self._draft and self._query_bytes >= residual:  # one freed block serves both
            per_token -= residual
        # A prompt's logits are gathered and then copied. Another step scores every request's keys.
        logits = min(limits.max_batched, _PROMPT_LOGPROB_ROWS) * 2 * plan.virtual(VOCAB)
        steps = [
            (logits // plan.parallel.tp, logits, logits) if self._is_last else (),
            (self._indexer_logits_bytes(limits.max_num_seqs),),
        ]
        freed = limits.max_batched * max(residual, self._query_bytes)
        if block := self._cutlass_call_bytes(limits.max_batched):
            per_token -= 7 * self._row_bytes  # fitted: tensors that reuse its block
            freed = max(freed, block)
        fresh = block + max(sum(round_up(n, 2 * MIB) for n in step if n > freed) for step in steps)
        fresh += 3 * self._flashmla_sums_bytes(limits.max_num_seqs)
        return max(self.allocated_peak_bytes, limits.max_batched * per_token + fresh + 10 * MIB)

    def _model_bytes(self) -> int:
        rows = {None: 0, Draft.MTP: self.model.hc_mult, Draft.DSPARK: 1.125}[self._draft]
        return (
            self._scratch_bytes()
            + self._attention_bytes()
            + self._graph_bytes()
            + int(self.limits.max_batched * rows * self._row_bytes)  # the draft's inputs
            + _REST_BYTES
            + _REST_BYTES_PER_LAYER * len(self.layers)
            + _REST_BYTES_OF_DSPARK * (self._draft is Draft.DSPARK)
        )

    @property
    def _attention(self) -> str:
        return next(iter(attention_on(self.chip)), "FLASHMLA")

    @property
    def _uses_flashmla(self) -> bool:
        return self._attention == "FLASHMLA"

    @property
    def _kernel_heads(self) -> int:
        heads = self.footprint.plan.shard(HEADS, 0).allocated
        return max(_FEWEST_HEADS[self._attention], 1 << (heads - 1).bit_length())

    @property
    def _query_bytes(self) -> int:
        return 2 * self._kernel_heads * self.model.head_dim

    def _indexer_logits_bytes(self, tokens: int) -> int:
        return tokens * 4 * ceil_div(self.limits.max_model_len, 4)

    def _scratch_bytes(self) -> int:
        """The experts, the indexer and FlashMLA take turns in one buffer. DSpark has a second."""
        limits, model = self.limits, self.model
        length, batch = limits.max_model_len, limits.max_batched
        keys = length * 8 * (5 if length <= 256 * KIB else 2) // 4
        needs = [self._expert_bytes(self.backend, batch), keys * _key_bytes(model, self.chip) + MIB]
        if self._uses_flashmla:
            gathered = 4 * (ceil_div(length, 4) + model.sliding_window + batch) * 2 * model.head_dim
            needs.append(gathered + batch * 4 * (model.index_topk + model.sliding_window))
        if self._draft is Draft.DSPARK:
            drafted = min(limits.max_num_seqs * limits.draft_tokens, batch)
            return max(needs) + self._expert_bytes(self.draft_backend, drafted)
        return max(*needs, self._expert_bytes(self.draft_backend, batch) if self._draft else 0)

    def _attention_bytes(self) -> int:
        """Block tables, the lists of keys that each token sees, and FlashInfer's partial sums."""
        limits, model, cache = self.limits, self.model, self.footprint.kv_cache
        compressed = round_up(ceil_div(limits.max_model_len, 128), 128)
        windows = (
            cache.groups_of(CachePolicy(_WINDOW_BLOCK_SIZE, model.sliding_window))
            + {None: 0, Draft.MTP: 1, Draft.DSPARK: 3.5}[self._draft]
        )
        indices = 2 * 4 * limits.max_batched * (compressed + int(windows * model.sliding_window))
        tables = 2 * 4 * limits.max_num_seqs * cache.table_entries(limits.max_model_len)
        if self._attention != "FLASHINFER":
            return indices + tables
        splits = ceil_div(model.sliding_window, 64) + ceil_div(
            max(compressed, model.index_topk), 64
        )
        partial_sums = 64 * self._kernel_heads * splits * (2 * model.head_dim + 4)
        return indices + tables + max(128 * MIB, partial_sums)

    def _graph_bytes(self) -> int:
        """The graphs' pool: the indexer's logits of the largest batch, and a fit for the rest."""
        limits, g = self.limits, self.model
        decoded = min(limits.decode_tokens, limits.graph_tokens)
        tensors = 1060 * self._row_bytes * limits.graph_tokens**0.58
        drafted = 3 * decoded * g.vocab_size * 5 // 6 if self._draft is Draft.DSPARK else 0
        tensors += self._flashmla_sums_bytes(decoded) + self._cutlass_call_bytes(
            limits.graph_tokens
        )
        return self._indexer_logits_bytes(decoded) + int(tensors) + drafted

    def _flashmla_sums_bytes(self, tokens: int) -> int:
        """Its partial sums in FP32: a row for each token, and one for each SM of an H100."""
        return (tokens + 132) * 2 * self._query_bytes if self._uses_flashmla and tokens else 0

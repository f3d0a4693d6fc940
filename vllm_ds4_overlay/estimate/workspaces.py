"""What vLLM allocates on a CUDA GPU beside the weights and the KV cache.

Sizes that vLLM's source states are computed as it computes them. The others, which depend on
torch's allocator, are fitted to rehearsals and say so.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.base.units import KIB, MIB, ceil_div, round_up
from vllm_ds4_overlay.estimate.kv_cache import CachePolicy, KvCache, key_bytes
from vllm_ds4_overlay.hardware.backends import (
    B12X_A16,
    DEEP_GEMM,
    FLASHINFER_CUTLASS,
    attention_on,
    is_ampere_or_ada,
)
from vllm_ds4_overlay.hardware.cards import Capability
from vllm_ds4_overlay.models.decoder.model import Decoder
from vllm_ds4_overlay.sharding.plan import HEADS, ROUTED, VOCAB, ShardPlan

WINDOW_BLOCK_SIZE = 64  # where an architecture has none of its own
_CUBLAS_BYTES = 32 * MIB  # for each stream that multiplies
_PAIR_ALL_REDUCE_BYTES = 64 * MIB  # the largest tensor that FlashInfer sums over two GPUs
_CUTLASS_TUNING_TOKENS = 8192
_FEWEST_HEADS = {"FLASHMLA": 64, "FLASHINFER": 8, "AMPERE": 16}
_PREFILL_LOGITS_BYTES = 512 * MIB  # the indexer scores a prompt in chunks of this size
_PROMPT_LOGPROB_ROWS = 1024
# Fitted: small tensors, repacked scales, and the allocator's rounding.
_REST_BYTES, _REST_BYTES_PER_LAYER, _REST_BYTES_OF_DSPARK = 32 * MIB, MIB // 2, 72 * MIB


@dataclass(frozen=True)
class BatchLimits:
    """The settings of a launch that its workspaces grow with."""

    max_model_len: int
    max_batched: int
    max_num_seqs: int
    draft_tokens: int  # 0 without a draft
    graph_tokens: int  # of the largest CUDA graph; 0 without graphs

    @property
    def decode_tokens(self) -> int:
        return min(self.max_num_seqs * (1 + self.draft_tokens), self.max_batched)


def buffer_bytes(m: Decoder, layers: range, draft: Draft | None, max_batched: int) -> int:
    """RoPE tables, the indexer's choices, and the hidden states that MTP or a stage reads."""
    ratios = m.compress_ratios[layers.start : layers.stop]
    tables = any(ratios) + bool(draft or not all(ratios))
    per_token = 4 * m.index_topk * (2 if draft else 1)
    per_token += 2 * m.hc_mult * m.hidden_size * ((draft is Draft.MTP) + (layers.start > 0))
    return tables * 4 * m.max_position_embeddings * m.qk_rope_head_dim + per_token * max_batched


@dataclass(frozen=True)
class Workspaces:
    """On one GPU of the stage that holds `layers`. An architecture adds what is its own."""

    TOKENS_PER_KEY: ClassVar[int]  # of the indexer
    MXFP4_KEYS_ON_AMPERE: ClassVar[bool] = False

    model: Decoder
    plan: ShardPlan
    kv_cache: KvCache
    draft: Draft | None  # if it is on this stage
    layers: range
    limits: BatchLimits
    chip: Capability
    backend: str  # of the routed experts, as `read_backend` names it
    draft_backend: str

    @property
    def held_bytes(self) -> int:
        """What stays allocated between steps."""
        streams = 4 + {None: 0, Draft.DSPARK: 1, Draft.MTP: 2}[self.draft]
        return (
            self._model_bytes()
            + self._sampling_bytes()
            + self._cutlass_tuning_bytes()
            + self._flashinfer_all_reduce_bytes()
            + streams * _CUBLAS_BYTES
        )

    @property
    def allocated_peak_bytes(self) -> int:
        """The tensors that are alive at the fullest moment of vLLM's profiling run. Fitted."""
        rows = 13.6 if self.draft is Draft.DSPARK else 9
        tensors = self.limits.max_batched * (rows * self._row_bytes + 2 * self._query_bytes)
        logits = self._indexer_logits_bytes(self.limits.decode_tokens)
        return max(int(tensors) + max(_PREFILL_LOGITS_BYTES, logits), self._sampling_peak_bytes())

    @property
    def peak_bytes(self) -> int:
        """What vLLM keeps free for a step: also the gaps that the allocator leaves in a prefill."""
        limits, plan = self.limits, self.plan
        residual = self.model.hc_mult * self._row_bytes
        per_token = 17 * self._row_bytes + 3 * self._query_bytes  # fitted
        if not self.draft and self._query_bytes >= residual:  # one freed block serves both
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
        """What the attention, the draft and the graphs keep allocated."""
        rows = {None: 0, Draft.MTP: self.model.hc_mult, Draft.DSPARK: 1.125}[self.draft]
        return (
            self._scratch_bytes()
            + self._attention_bytes()
            + self._graph_bytes()
            + int(self.limits.max_batched * rows * self._row_bytes)  # the draft's inputs
            + _REST_BYTES
            + _REST_BYTES_PER_LAYER * len(self.layers)
            + _REST_BYTES_OF_DSPARK * (self.draft is Draft.DSPARK)
        )

    @property
    def _attention(self) -> str:
        return next(iter(attention_on(self.chip)), "FLASHMLA")

    @property
    def _uses_flashmla(self) -> bool:
        return self._attention == "FLASHMLA"

    @property
    def _kernel_heads(self) -> int:
        heads = self.plan.shard(HEADS, 0).allocated
        return max(_FEWEST_HEADS[self._attention], 1 << (heads - 1).bit_length())

    @property
    def _query_bytes(self) -> int:
        return 2 * self._kernel_heads * self.model.head_dim

    def _indexer_logits_bytes(self, tokens: int) -> int:
        return tokens * 4 * ceil_div(self.limits.max_model_len, self.TOKENS_PER_KEY)

    def _scratch_bytes(self) -> int:
        """The experts, the indexer and FlashMLA take turns in one buffer. DSpark has a second."""
        limits, model = self.limits, self.model
        length, batch = limits.max_model_len, limits.max_batched
        keys = length * 8 * (5 if length <= 256 * KIB else 2) // self.TOKENS_PER_KEY
        key = key_bytes(model, self.MXFP4_KEYS_ON_AMPERE and is_ampere_or_ada(self.chip))
        needs = [self._expert_bytes(self.backend, batch), keys * key + MIB]
        if self._uses_flashmla:
            rows = ceil_div(length, self.TOKENS_PER_KEY) + model.sliding_window + batch
            gathered = 4 * rows * 2 * model.head_dim
            needs.append(gathered + batch * 4 * (model.index_topk + model.sliding_window))
        if self.draft is Draft.DSPARK:
            drafted = min(limits.max_num_seqs * limits.draft_tokens, batch)
            draft = replace(self, model=model.of_draft)
            return max(needs) + draft._expert_bytes(self.draft_backend, drafted)
        return max(*needs, self._expert_bytes(self.draft_backend, batch) if self.draft else 0)

    def _attention_bytes(self) -> int:
        """Block tables, the lists of keys that each token sees, and FlashInfer's partial sums."""
        limits, model, cache = self.limits, self.model, self.kv_cache
        compressed = round_up(ceil_div(limits.max_model_len, 128), 128)
        windows = (
            cache.groups_of(CachePolicy(WINDOW_BLOCK_SIZE, model.sliding_window))
            + {None: 0, Draft.MTP: 1, Draft.DSPARK: 3.5}[self.draft]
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
        drafted = 3 * decoded * g.vocab_size * 5 // 6 if self.draft is Draft.DSPARK else 0
        tensors += self._flashmla_sums_bytes(decoded) + self._cutlass_call_bytes(
            limits.graph_tokens
        )
        return self._indexer_logits_bytes(decoded) + int(tensors) + drafted

    def _flashmla_sums_bytes(self, tokens: int) -> int:
        """Its partial sums in FP32: a row for each token, and one for each SM of an H100."""
        return (tokens + 132) * 2 * self._query_bytes if self._uses_flashmla and tokens else 0

    @property
    def _is_last(self) -> bool:
        return self.layers.stop == self.model.layers

    @property
    def _row_bytes(self) -> int:
        return 2 * self.model.hidden_size

    @property
    def _expert_width(self) -> int:
        return max(shard.allocated for shard in self.plan.shards(ROUTED))

    def _expert_bytes(self, backend: str, tokens: int) -> int:
        g = self.model
        width, routed = self._expert_width, tokens * g.num_experts_per_tok
        if backend == FLASHINFER_CUTLASS:  # it allocates the rest itself
            return tokens * self._row_bytes
        if backend == DEEP_GEMM:  # each expert's rows are padded to 128, in FP8 and again in BF16
            rows = round_up(routed + min(routed, g.n_routed_experts) * 127, 128)
            return rows * (g.hidden_size + 2 * max(g.hidden_size, 2 * width))
        if backend == B12X_A16:  # the last term is fitted
            tensors = routed * (self._row_bytes + 2 * width) + tokens * self._row_bytes
            return tensors + min(94 * MIB, 18 * KIB * routed)
        return 2 * routed * self._row_bytes  # as Marlin has it

    def _cutlass_call_bytes(self, tokens: int) -> int:
        """FlashInfer's CUTLASS experts allocate both products' buffers anew in each call."""
        if self.backend != FLASHINFER_CUTLASS:
            return 0
        g = self.model
        per_row = 2 * max(self._row_bytes, 4 * self._expert_width) + g.hidden_size // 32
        return tokens * g.num_experts_per_tok * per_row + 11 * MIB

    def _cutlass_tuning_bytes(self) -> int:
        """Their autotuner keeps its last inputs and scales. The last term is fitted."""
        if self.backend != FLASHINFER_CUTLASS:
            return 0
        g, width = self.model, self._expert_width
        rows = _CUTLASS_TUNING_TOKENS * g.num_experts_per_tok * (width + self._row_bytes)
        return rows + 3 * g.n_routed_experts * width * g.hidden_size // 32 + 31 * MIB

    def _flashinfer_all_reduce_bytes(self) -> int:
        """Its buffers are large only for a pair of Hopper GPUs; this is without NVLink multicast.

        vLLM then also keeps the exception that told it so, and with it the first rank's tensors
        of the first step that fits those buffers.
        """
        if (self.chip[0], self.plan.parallel.tp) != (9, 2):
            return 0
        batch = self.limits.max_batched * self._row_bytes
        return 9 * _PAIR_ALL_REDUCE_BYTES + 14 * min(batch, _PAIR_ALL_REDUCE_BYTES)

    def _sampling_bytes(self) -> int:
        """Penalty counts, the draft's logits, and the scratch of top-k and top-p."""
        if not self._is_last:
            return 0
        limits, g = self.limits, self.model
        per_request = g.vocab_size * (4 + 2 * limits.draft_tokens)
        scratch = 80 * KIB * limits.decode_tokens if self.draft else 0
        return limits.max_num_seqs * per_request + scratch

    def _sampling_peak_bytes(self) -> int:
        return self.limits.decode_tokens * 10 * self.model.vocab_size * self._is_last

"""What vLLM allocates on a CUDA GPU beside the weights and the KV cache.

Sizes that vLLM's source states are computed as it computes them. The others, which depend on
torch's allocator, are fitted to rehearsals and say so.
"""

from dataclasses import dataclass

from vllm_ds4_overlay.hardware.cards import Capability
from vllm_ds4_overlay.plan.footprint import Footprint
from vllm_ds4_overlay.plan.geometry import Draft
from vllm_ds4_overlay.plan.shard_plan import Dim
from vllm_ds4_overlay.units import KIB, MIB, ceil_div, round_up

_CUBLAS_BYTES = 32 * MIB  # for each stream that multiplies
_PREFILL_LOGITS_BYTES = 512 * MIB  # the indexer scores a prompt in chunks of this size
_PROMPT_LOGPROB_ROWS = 1024
_CUTLASS, _CUTLASS_TUNING_TOKENS = "flashinfer_cutlass", 8192
# Fitted: small tensors, repacked scales, and the allocator's rounding.
_REST_BYTES, _REST_BYTES_PER_LAYER, _REST_BYTES_OF_DSPARK = 12 * MIB, MIB // 2, 72 * MIB


@dataclass(frozen=True)
class Limits:
    """The settings of a launch that its workspaces grow with."""

    max_model_len: int
    max_batched: int
    max_num_seqs: int
    draft_tokens: int  # 0 without a draft
    graph_tokens: int  # of the largest CUDA graph; 0 without graphs

    @property
    def decode_tokens(self) -> int:
        return min(self.max_num_seqs * (1 + self.draft_tokens), self.max_batched)


@dataclass(frozen=True)
class Workspaces:
    """On one GPU of the stage that holds `layers`."""

    footprint: Footprint
    layers: range
    limits: Limits
    chip: Capability
    backend: str  # of the routed experts, as `layout.find_backend` takes it
    draft_backend: str

    @property
    def held_bytes(self) -> int:
        """What stays allocated between steps."""
        streams = 4 + {None: 0, Draft.DSPARK: 1, Draft.MTP: 2}[self._draft]
        return (
            self._scratch_bytes()
            + self._attention_bytes()
            + self._sampling_bytes()
            + self._graph_bytes()
            + self._cutlass_tuning_bytes()
            + streams * _CUBLAS_BYTES
            + _REST_BYTES
            + _REST_BYTES_PER_LAYER * len(self.layers)
            + _REST_BYTES_OF_DSPARK * (self._draft is Draft.DSPARK)
        )

    @property
    def allocated_peak_bytes(self) -> int:
        """Fitted: the tensors alive at the fullest moment of vLLM's profiling run."""
        rows = 13.6 if self._draft is Draft.DSPARK else 9
        tensors = self.limits.max_batched * (rows * self._row_bytes + 2 * self._query_bytes)
        logits = self._indexer_logits_bytes(self.limits.decode_tokens)
        return max(int(tensors) + max(_PREFILL_LOGITS_BYTES, logits), self._sampling_peak_bytes())

    @property
    def peak_bytes(self) -> int:
        """What vLLM keeps free for a step: also the gaps that the allocator leaves in a prefill."""
        limits, plan = self.limits, self.footprint.plan
        residual = self.footprint.model.geometry.streams * self._row_bytes
        per_token = 17 * self._row_bytes + 3 * self._query_bytes  # fitted
        if not self._draft and self._query_bytes >= residual:  # one freed block serves both
            per_token -= residual
        # A prompt's logits are gathered and then copied. Another step scores every request's keys.
        logits = min(limits.max_batched, _PROMPT_LOGPROB_ROWS) * 2 * plan.virtual(Dim.VOCAB)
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

    @property
    def _is_last(self) -> bool:
        return self.layers.stop == self.footprint.pipeline.layers

    @property
    def _draft(self) -> Draft | None:
        return self.footprint.draft if self._is_last else None

    @property
    def _row_bytes(self) -> int:
        return 2 * self.footprint.model.geometry.hidden

    @property
    def _expert_width(self) -> int:
        return max(shard.allocated for shard in self.footprint.plan.shards(Dim.ROUTED))

    @property
    def _uses_flashmla(self) -> bool:
        return self.chip[0] != 12

    @property
    def _kernel_heads(self) -> int:
        heads = self.footprint.plan.shard(Dim.HEADS, 0).allocated
        return max(64 if self._uses_flashmla else 8, 1 << (heads - 1).bit_length())

    @property
    def _query_bytes(self) -> int:
        return 2 * self._kernel_heads * self.footprint.model.geometry.head_dim

    def _indexer_logits_bytes(self, tokens: int) -> int:
        return tokens * 4 * ceil_div(self.limits.max_model_len, 4)

    def _scratch_bytes(self) -> int:
        """The experts, the indexer and FlashMLA take turns in one buffer. DSpark has a second."""
        limits, model = self.limits, self.footprint.model
        length, batch, g = limits.max_model_len, limits.max_batched, model.geometry
        keys = length * 8 * (5 if length <= 256 * KIB else 2) // 4
        needs = [self._expert_bytes(self.backend, batch), keys * (g.index_head_dim + 4) + MIB]
        if self._uses_flashmla:
            gathered = 4 * (ceil_div(length, 4) + model.window + batch) * 2 * g.head_dim
            needs.append(gathered + batch * 4 * (model.index_topk + model.window))
        if self._draft is Draft.DSPARK:
            drafted = min(limits.max_num_seqs * limits.draft_tokens, batch)
            return max(needs) + self._expert_bytes(self.draft_backend, drafted)
        return max(*needs, self._expert_bytes(self.draft_backend, batch) if self._draft else 0)

    def _expert_bytes(self, backend: str, tokens: int) -> int:
        g, name = self.footprint.model.geometry, backend.lower()
        width, routed = self._expert_width, tokens * g.experts_per_token
        if name == _CUTLASS:  # it allocates the rest itself
            return tokens * self._row_bytes
        if name == "deep_gemm":  # each expert's rows are padded to 128, in FP8 and again in BF16
            rows = round_up(routed + min(routed, g.experts) * 127, 128)
            return rows * (g.hidden + 2 * max(g.hidden, 2 * width))
        if name == "b12x_mxfp4_bf16":  # the last term is fitted
            tensors = routed * (self._row_bytes + 2 * width) + tokens * self._row_bytes
            return tensors + min(94 * MIB, 18 * KIB * routed)
        return 2 * routed * self._row_bytes  # as Marlin has it

    def _cutlass_call_bytes(self, tokens: int) -> int:
        """FlashInfer's CUTLASS experts allocate both products' buffers anew in each call."""
        if self.backend.lower() != _CUTLASS:
            return 0
        g = self.footprint.model.geometry
        per_row = 2 * max(self._row_bytes, 4 * self._expert_width) + g.hidden // 32
        return tokens * g.experts_per_token * per_row + 11 * MIB

    def _cutlass_tuning_bytes(self) -> int:
        """Their autotuner keeps its last inputs and scales. The last term is fitted."""
        if self.backend.lower() != _CUTLASS:
            return 0
        g, width = self.footprint.model.geometry, self._expert_width
        rows = _CUTLASS_TUNING_TOKENS * g.experts_per_token * (width + self._row_bytes)
        return rows + 3 * g.experts * width * g.hidden // 32 + 31 * MIB

    def _attention_bytes(self) -> int:
        """Block tables, the lists of keys that each token sees, and FlashInfer's partial sums."""
        limits, model, cache = self.limits, self.footprint.model, self.footprint.kv_cache
        compressed = round_up(ceil_div(limits.max_model_len, 128), 128)
        windows = (
            cache.window_groups(model.window)
            + {None: 0, Draft.MTP: 1, Draft.DSPARK: 3.5}[self._draft]
        )
        indices = 2 * 4 * limits.max_batched * (compressed + int(windows * model.window))
        tables = 2 * 4 * limits.max_num_seqs * cache.table_entries(limits.max_model_len)
        if self._uses_flashmla:
            return indices + tables
        splits = ceil_div(model.window, 64) + ceil_div(max(compressed, model.index_topk), 64)
        partial_sums = 64 * self._kernel_heads * splits * (2 * model.geometry.head_dim + 4)
        return indices + tables + max(128 * MIB, partial_sums)

    def _sampling_bytes(self) -> int:
        """Penalty counts, the draft's logits and inputs, and the scratch of top-k and top-p."""
        if not self._is_last:
            return 0
        limits, g = self.limits, self.footprint.model.geometry
        per_request = g.vocab * (4 + 2 * limits.draft_tokens)
        inputs = {None: 0, Draft.MTP: g.streams, Draft.DSPARK: 1.125}[self._draft] * self._row_bytes
        scratch = 80 * KIB * limits.decode_tokens if self._draft else 0
        return limits.max_num_seqs * per_request + int(limits.max_batched * inputs) + scratch

    def _sampling_peak_bytes(self) -> int:
        return self.limits.decode_tokens * 10 * self.footprint.model.geometry.vocab * self._is_last

    def _graph_bytes(self) -> int:
        """The graphs' pool: the indexer's logits of the largest batch, and a fit for the rest."""
        limits, g = self.limits, self.footprint.model.geometry
        decoded = min(limits.decode_tokens, limits.graph_tokens)
        tensors = 1060 * self._row_bytes * limits.graph_tokens**0.58
        drafted = 3 * decoded * g.vocab * 5 // 6 if self._draft is Draft.DSPARK else 0
        tensors += self._flashmla_sums_bytes(decoded) + self._cutlass_call_bytes(
            limits.graph_tokens
        )
        return self._indexer_logits_bytes(decoded) + int(tensors) + drafted

    def _flashmla_sums_bytes(self, tokens: int) -> int:
        """Its partial sums in FP32: a row for each token, and one for each SM of an H100."""
        return (tokens + 132) * 2 * self._query_bytes if self._uses_flashmla and tokens else 0

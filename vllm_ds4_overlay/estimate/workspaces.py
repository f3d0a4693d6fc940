"""What vLLM allocates on a CUDA GPU beside the weights and the KV cache.

Sizes that vLLM's source states are computed as it computes them. The others, which depend on
torch's allocator, are fitted to rehearsals and say so.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.base.units import KIB, MIB, round_up
from vllm_ds4_overlay.estimate.kv_cache import KvCache
from vllm_ds4_overlay.hardware.backends import B12X_A16, DEEP_GEMM, FLASHINFER_CUTLASS
from vllm_ds4_overlay.hardware.cards import Capability
from vllm_ds4_overlay.models.base import Model
from vllm_ds4_overlay.sharding.plan import ROUTED, ShardPlan

_CUBLAS_BYTES = 32 * MIB  # for each stream that multiplies
_PAIR_ALL_REDUCE_BYTES = 64 * MIB  # the largest tensor that FlashInfer sums over two GPUs
_CUTLASS_TUNING_TOKENS = 8192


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


@dataclass(frozen=True)
class Workspaces(ABC):
    """On one GPU of the stage that holds `layers`. An architecture adds what is its own."""

    model: Model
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
    @abstractmethod
    def allocated_peak_bytes(self) -> int:
        """The tensors that are alive at the fullest moment of vLLM's profiling run."""

    @property
    @abstractmethod
    def peak_bytes(self) -> int:
        """What vLLM keeps free for a step: also the gaps that the allocator leaves in a prefill."""

    @abstractmethod
    def _model_bytes(self) -> int:
        """What the architecture's attention, draft and graphs keep allocated."""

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

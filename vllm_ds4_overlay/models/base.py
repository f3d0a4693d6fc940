"""What an architecture tells the rest of the package. It needs neither torch nor vLLM."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.sharding.plan import ROUTED, Dimension, ExpertLayout, Parallelism, ShardPlan
from vllm_ds4_overlay.sharding.storage import Format
from vllm_ds4_overlay.sharding.tensors import DTYPE_BYTES, TensorSpec

type Config = Mapping[str, Any]  # a `config.json`, as released or as transformers rewrites it


@dataclass(frozen=True)
class TensorNames:
    """How the architecture's checkpoints name their tensors."""

    embedding: str
    draft_prefix: str
    draft_marks: Mapping[str, Draft]  # parts of names that only one kind of draft has
    first_expert: str  # what stands between a layer's name and the part of one expert's matrix
    foreign: re.Pattern[str]  # stored, but left to vLLM


@dataclass(frozen=True)
class Miniature:
    """Makes small stand-ins for a release, for `tiny`, the demo and a short rehearsal."""

    # From a draft and keys to replace: a config whose sizes divide as badly as a release's.
    tiny_config: Callable[..., dict[str, Any]]
    cut_to: Callable[[Config, int], dict[str, Any]]  # keeps this many layers, and the draft
    # The config to go with the byte-level stand-in tokenizer of this size.
    with_tokenizer: Callable[[Config, int], dict[str, Any]] = lambda config, size: dict(config)
    # The tokens that vLLM looks for in any tokenizer, by id.
    reserved_tokens: Mapping[int, str] = field(default_factory=dict)
    in_transformers: bool = True  # if not, the reference is stock vLLM on one rank


@dataclass(frozen=True, kw_only=True)
class Model(ABC):
    """A subclass is an architecture, and an instance is one checkpoint's sizes and formats.

    The static methods take a config, since they must also serve one that `from_config` refuses:
    vLLM can run another quantization by itself, at a size that divides.
    """

    NAME: ClassVar[str]
    KEY: ClassVar[str]  # for --architecture
    RELEASES: ClassVar[Mapping[str, dict[str, Any]]]  # configs by hub id
    TENSOR_NAMES: ClassVar[TensorNames]
    PARSER: ClassVar[str]  # vLLM's name for its tokenizer mode, tool parser and reasoning parser
    BLOCK_SIZE: ClassVar[int | None]  # of the KV cache, in tokens; None leaves it to vLLM
    MINIATURE: ClassVar[Miniature]

    config: Config = field(compare=False, repr=False)
    layers: int
    hidden_size: int
    vocab_size: int
    n_routed_experts: int
    num_experts_per_tok: int
    max_position_embeddings: int
    expert_format: Format
    draft: Draft | None
    draft_stages: int  # which are numbered on from the last layer
    draft_inputs: tuple[int, ...]  # the target's layers whose output DSpark reads
    draft_expert_format: Format

    @staticmethod
    @abstractmethod
    def matches(config: Config) -> bool:
        """Whether the config is of this architecture, with the sizes that `needs_plan` reads."""

    @classmethod
    @abstractmethod
    def from_config(cls, config: Config) -> Self:
        """Raises `BadInputError` for a config that is broken or has no shard plan."""

    @staticmethod
    @abstractmethod
    def needs_plan(config: Config, parallel: Parallelism) -> bool:
        """Whether stock vLLM would refuse this size, or get it wrong."""

    @classmethod
    @abstractmethod
    def draft_in(cls, config: Config) -> Draft | None: ...

    @staticmethod
    @abstractmethod
    def draft_fault(config: Config) -> str | None:
        """Why vLLM cannot serve the draft that the config describes, if it cannot."""

    @property
    @abstractmethod
    def dimensions(self) -> Mapping[str, Dimension]:
        """The table that the shard plan works from."""

    @property
    @abstractmethod
    def target_tensors(self) -> tuple[TensorSpec, ...]: ...

    @property
    @abstractmethod
    def draft_tensors(self) -> tuple[TensorSpec, ...]:
        """The draft's own. It shares the target's embedding and head."""

    def corrections(self, target: Format | None, draft: Format | None) -> dict[str, Any]:
        """The config keys to replace so that it describes these experts, as far as keys can."""
        return {}

    @property
    def foreign_tensors(self) -> tuple[TensorSpec, ...]:
        """Those of `TENSOR_NAMES.foreign` that are known, for `plan` and `tiny`."""
        return ()

    def plan(self, parallel: Parallelism, experts: ExpertLayout) -> ShardPlan:
        plan = ShardPlan(self.dimensions, parallel, experts)
        if not any(plan.attention_free):
            return plan
        attention = sum(
            math.prod(spec.allocated_shape(plan, 0)) * DTYPE_BYTES[spec.dtype]
            for spec in self.target_tensors
            if spec.needs_heads
        )
        blocks = self.dimensions[ROUTED].total / experts.alignment
        return replace(plan, attention_blocks=attention / self.routed_bytes * blocks)

    @cached_property
    def routed_bytes(self) -> int:
        """Of all the target's routed experts."""
        return sum(spec.nbytes * spec.experts for spec in self.target_tensors)

    @property
    def of_draft(self) -> Self:
        """The same sizes, with the format that the draft's experts have."""
        return replace(self, expert_format=self.draft_expert_format)

    @property
    def can_draft(self) -> bool:
        return self.draft is not None and not self.draft_fault(self.config)


Architecture = type[Model]

"""What an architecture tells the rest of the package. It needs neither torch nor vLLM."""

import math
import pkgutil
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.base.errors import BadInputError, NoPlanError
from vllm_ds4_overlay.hardware.backends import MoeBackend, attention_on, find_backend
from vllm_ds4_overlay.hardware.cards import Capability
from vllm_ds4_overlay.sharding.layout import ExpertLayout, Layout
from vllm_ds4_overlay.sharding.plan import ROUTED, Dimension, Parallelism, ShardPlan
from vllm_ds4_overlay.sharding.storage import Format
from vllm_ds4_overlay.sharding.tensors import DTYPE_BYTES, TensorSpec

if TYPE_CHECKING:
    from vllm_ds4_overlay.estimate.kv_cache import LayerCache
    from vllm_ds4_overlay.estimate.workspaces import Workspaces
    from vllm_ds4_overlay.plugin.adapter import Adapter
    from vllm_ds4_overlay.policy.request import LaunchRequest

Config = Mapping[str, Any]  # a `config.json`, as released or as transformers rewrites it


@dataclass(frozen=True)
class TensorNames:
    """How the architecture's checkpoints name their tensors."""

    embedding: str
    draft_prefix: str
    draft_marks: Mapping[str, Draft]  # parts of names that only one kind of draft has
    first_expert: str  # what stands between a layer's name and the part of one expert's matrix
    foreign: re.Pattern[str]  # stored, but left to vLLM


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
    # vLLM's class names: of the target, of a wrapper that adds vision, and of the drafts.
    TARGET_CLASS: ClassVar[str]
    WRAPPER_CLASS: ClassVar[str | None]
    DRAFT_CLASSES: ClassVar[Mapping[str, Draft]]
    PADDED_KEYS: ClassVar[Mapping[str, str]]  # config keys that get a dimension's virtual size
    PARSER: ClassVar[str]  # vLLM's name for its tokenizer mode, tool parser and reasoning parser
    PARSER_MODULE: ClassVar[str]  # whose `ToolParser` and `ReasoningParser` replace those
    BLOCK_SIZE: ClassVar[int | None]  # of the KV cache, in tokens; None leaves it to vLLM
    ADAPTER: ClassVar[str]  # as `module:class`
    IN_TRANSFORMERS: ClassVar[bool] = True  # if not, the reference is stock vLLM on one rank
    AMPERE_INDEXER_DTYPES: ClassVar[tuple[str, ...]] = ()  # that may be named, besides `auto`
    RESERVED_TOKENS: ClassVar[Mapping[int, str]] = {}  # that vLLM looks for in any tokenizer, by id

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

    @staticmethod
    @abstractmethod
    def draft_in(config: Config) -> Draft | None: ...

    @staticmethod
    @abstractmethod
    def draft_fault(config: Config) -> str | None:
        """Why vLLM cannot serve the draft that the config describes, if it cannot."""

    @staticmethod
    @abstractmethod
    def check_request(request: "LaunchRequest") -> None:
        """Refuses the options that this architecture's kernels cannot take."""

    @staticmethod  # noqa: B027
    def check_planned_hardware(
        parallel: Parallelism, stages: int, chip: Capability | None, backend: str
    ) -> None:
        """Raises `NoPlanError` where the plan is not verified. The chip may not be known yet."""

    @staticmethod  # noqa: B027
    def check_planned_options(request: "LaunchRequest") -> None:
        """The same, for the options that an estimate does not know."""

    @staticmethod
    def runs_on(chip: Capability) -> bool:
        """Whether there is an attention kernel for it."""
        return bool(attention_on(chip))

    @staticmethod
    def with_tokenizer(config: Config, size: int) -> dict[str, Any]:
        """The config to go with the byte-level stand-in tokenizer of this size."""
        return dict(config)

    @staticmethod
    @abstractmethod
    def cut_to(config: Config, layers: int) -> dict[str, Any]:
        """The config of only a few layers and the draft, for a short rehearsal."""

    @staticmethod
    @abstractmethod
    def tiny_config(draft: Draft | None = None, **overrides: Any) -> dict[str, Any]:
        """A small config whose sizes divide as badly as a release's. It always has a draft."""

    @classmethod
    def adapter(cls) -> "Adapter":
        """This imports torch."""
        return pkgutil.resolve_name(cls.ADAPTER)()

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

    @abstractmethod
    def corrections(self, target: Format, draft: Format | None) -> dict[str, Any]:
        """The config keys to replace so that it describes experts stored in these formats."""

    @abstractmethod
    def kv_caches(self, draft_stages: int, chip: Capability) -> Iterator["LayerCache"]: ...

    @abstractmethod
    def buffer_bytes(self, layers: range, draft: Draft | None, max_batched: int) -> int:
        """The tensors that these layers, and this draft beside them, make for themselves."""

    @property
    @abstractmethod
    def workspaces(self) -> type["Workspaces"]: ...

    @property
    def foreign_tensors(self) -> tuple[TensorSpec, ...]:
        """Those of `TENSOR_NAMES.foreign` that are known, for `plan` and `tiny`."""
        return ()

    @property
    def stage_starts(self) -> tuple[int, ...]:
        """The layers at which the planner may begin a pipeline stage."""
        return tuple(range(self.layers))

    def resident_share(self, spec: TensorSpec, tp: int, chip: Capability) -> float:
        """The bytes on a GPU for each stored byte that the plan gives its rank."""
        return spec.row_copies

    def host_tables(self, tp: int, layers: range) -> list[list[int]]:
        """For each rank, the bytes of each tensor of these layers that it keeps in host memory."""
        return [[] for _ in range(tp)]

    def stock_alignment(self, backend: MoeBackend, chip: Capability) -> int:
        """What vLLM rounds a rank's expert width up to, at a size that divides."""
        return backend.alignment

    def gains_from_plan(self, tp: int, backend: MoeBackend, chip: Capability) -> bool:
        """Whether rotation would remove vLLM's own padding, at a size that divides."""
        return False

    def prefers_plan(
        self, parallel: Parallelism, stages: int, chip: Capability, backend: str, layout: Layout
    ) -> bool:
        """Whether a size that divides gets the plan too. `backend` has `auto` resolved."""
        try:
            self.check_planned_hardware(parallel, stages, chip, backend)
        except NoPlanError:
            return False
        gains = self.gains_from_plan(parallel.tp, find_backend(backend), chip)
        return gains and layout is not Layout.PADDED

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


def config_size(key: str, value: object, least: int = 1, most: int = 1 << 24) -> int:
    """The limits are far above any release, and low enough to answer a wrong config at once."""
    if type(value) is not int or not least <= value <= most:
        raise BadInputError(
            f"config: {key} must be a whole number from {least} to {most}, not {value!r:.40}"
        )
    return value

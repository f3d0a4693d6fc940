"""What the plugin needs to know of vLLM's code for one architecture."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.models.base import Architecture, Config, Model
from vllm_ds4_overlay.plugin.hooks import Hook

if TYPE_CHECKING:
    from torch.nn import Module
    from vllm.config import ModelConfig, VllmConfig

    from vllm_ds4_overlay.sharding.plan import ShardPlan


class Adapter(ABC):
    """Every vLLM process loads it, so only its methods and hooks import torch or vLLM."""

    ARCHITECTURE: ClassVar[Architecture]
    # vLLM's class names: of the target, of a wrapper that adds vision, and of the drafts.
    TARGET_CLASS: ClassVar[str]
    WRAPPER_CLASS: ClassVar[str | None] = None
    DRAFT_CLASSES: ClassVar[Mapping[str, Draft]]
    PADDED_KEYS: ClassVar[Mapping[str, str]]  # config keys that get a dimension's virtual size
    PARSER_MODULE: ClassVar[str]  # whose `ToolParser` and `ReasoningParser` replace vLLM's
    PACKAGE: ClassVar[str]  # of the model code that the plan is for
    # They last while a planned model is constructed, and each wrapper first takes its `Builder`.
    BUILD_HOOKS: ClassVar[Sequence[Hook]]
    ANY_SIZE_HOOKS: ClassVar[Sequence[Hook]] = ()
    # The endings of a draft's parameters that vLLM replaces by the target's.
    SHARED_PARAMETERS: ClassVar[tuple[str, ...]]

    def any_size_hooks(self, config: Config, is_draft: bool) -> Sequence[Hook]:
        """Those of `ANY_SIZE_HOOKS` that last while it is constructed."""
        return ()

    @abstractmethod
    def finish(self, module: Module, vllm_config: VllmConfig, plan: ShardPlan | None) -> None:
        """Changes a constructed target, at any size. There is no plan where the size divides."""

    @abstractmethod
    def scales_are_exponents(self, model_config: ModelConfig) -> bool | None:
        """Whether vLLM builds E8M0 scales or FP32 ones. None leaves stored scales as they are."""

    @abstractmethod
    def uses_sequence_parallel(self, vllm_config: VllmConfig) -> bool: ...

    @abstractmethod
    def decoder_layers(self, module: Module) -> dict[int, Module]:
        """This pipeline stage's layers, by the number that vLLM gave each."""

    @abstractmethod
    def local_experts(self, layer: Module) -> Iterable[int]:
        """Those that this rank holds under expert parallelism."""

    @abstractmethod
    def check_draft(
        self, layers: Mapping[int, Module], model: Model, vllm_config: VllmConfig
    ) -> None:
        """Stops the start if vLLM has built the draft wrongly."""

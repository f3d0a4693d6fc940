"""Gives vLLM's constructors the sizes of this rank, and settles the layout of the experts."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vllm.distributed import get_ep_group, get_tensor_model_parallel_world_size
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.models.utils import extract_layer_index

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.hardware.backends import find_backend
from vllm_ds4_overlay.models.base import Model
from vllm_ds4_overlay.plugin.hooks import Hooks
from vllm_ds4_overlay.policy.planned import check_plannable
from vllm_ds4_overlay.policy.refusals import check_exchange, check_expert_offsets
from vllm_ds4_overlay.policy.request import LaunchRequest
from vllm_ds4_overlay.sharding.plan import (
    ROUTED,
    VOCAB,
    Layout,
    Parallelism,
    ShardPlan,
    choose_layout,
)
from vllm_ds4_overlay.sharding.storage import Format
from vllm_ds4_overlay.transport.bootstrap import GlooGroup

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.model_executor.layers.fused_moe import FusedMoEConfig

# Where each of vLLM's MoE methods keeps the backend that it chose.
_BACKEND_ATTRIBUTES = {
    Format.MXFP4: "mxfp4_backend",
    Format.NVFP4: "nvfp4_backend",
    Format.FP8: "fp8_backend",
    Format.PLAIN: "unquantized_backend",
}
HOOKS = Hooks(until="vLLM pads the vocabulary for each rank")


class Builder:
    """Holds the plan, whose expert layout is settled once vLLM has chosen a MoE backend."""

    def __init__(
        self,
        vllm_config: VllmConfig,
        model: Model,
        is_draft: bool,
        parallel: Parallelism,
        layout: str,
    ) -> None:
        self.model, self.is_draft = model.of_draft if is_draft else model, is_draft
        self._config, self._layout = vllm_config, layout
        self._group = get_ep_group()  # the MoE group, with or without expert parallelism
        self._settled = False
        self.rank: int = self._group.rank_in_group
        # A draft's own config may claim one rank; its layers are built on the real groups.
        tp = get_tensor_model_parallel_world_size()
        parallel = replace(
            parallel,
            tp=tp,
            replicas=self._group.world_size // tp,
            shares_kv=vllm_config.kv_transfer_config is not None,
        )
        self.plan = ShardPlan(self.model.dimensions, parallel)

    @HOOKS.wrap(
        "vllm.model_executor.layers.vocab_parallel_embedding:VocabParallelEmbedding.__init__",
        reason="it pads the vocabulary to 64 whatever the number of ranks",
    )
    def vocabulary(self, original: Callable[..., None], *args: object, **kwargs: object) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        if not call.arguments.get("disable_tp"):  # DSpark's Markov head is replicated
            call.arguments["padding_size"] = self.plan.virtual(VOCAB)
        original(*call.args, **call.kwargs)

    def expert_arguments(self) -> dict[str, object]:
        """What to pass to vLLM's `FusedMoEFactory` in place of the model's own."""
        return {
            "intermediate_size": self.plan.virtual(ROUTED),  # until the backend is known
            "routed_experts_cls": PlannedExperts,
            "routed_experts_args": {"on_backend": self._fit_experts},
        }

    def _fit_experts(self, method: object, moe_config: FusedMoEConfig, prefix: str) -> None:
        stored = self.model.expert_format
        if (chosen := getattr(method, _BACKEND_ATTRIBUTES[stored], None)) is None:
            raise BadInputError(
                f"vLLM builds {prefix} with {type(method).__name__}, but the shard plan only "
                f"loads these experts as they are stored ({stored}); drop the quantization option"
            )
        if not self.plan.splits(ROUTED):
            experts, parallel = moe_config.num_experts, self.plan.parallel
            check_expert_offsets(chosen.name, experts, parallel.ranks)
            check_exchange(self._config.parallel_config.all2all_backend, experts, parallel)
            return
        if not self._settled:
            self._settle(chosen.name)
        layer = extract_layer_index(prefix)
        width = self.plan.shard(ROUTED, self.rank, layer).allocated
        moe_config.intermediate_size = self.plan.virtual(ROUTED, self.rank, layer)
        moe_config.intermediate_size_per_partition = width
        moe_config.intermediate_size_per_partition_unpadded = width

    def _settle(self, backend: str) -> None:
        """Ranks exchange their choices, which could differ by card or by node."""
        autotune = bool(self._config.kernel_config.enable_flashinfer_autotune)
        choice = (self._layout, backend, autotune)
        choices = GlooGroup(self._group.cpu_group).gather(choice)
        layouts, backends, autotunes = zip(*choices, strict=True)
        Variable.LAYOUT.check_same(layouts)
        stages = self._config.parallel_config.pipeline_parallel_size
        asked = LaunchRequest(
            self.model.config, self.plan.parallel, {}, pipeline_parallel_size=stages
        )
        for name in backends:  # `auto` falls back to other kernels in silence
            check_plannable(replace(asked, moe_backend=name), type(self.model))
        experts = choose_layout(
            Layout(layouts[0]), [find_backend(name) for name in backends], autotune=any(autotunes)
        )
        self.plan, self._settled = self.model.plan(self.plan.parallel, experts), True


class PlannedExperts(RoutedExperts):
    """Lets the plan set the width after vLLM has chosen a backend, and before it allocates."""

    def __init__(self, *args: Any, on_backend: Callable[..., None], **kwargs: Any) -> None:
        self._on_backend = on_backend
        super().__init__(*args, **kwargs)

    def _get_quant_method(self, prefix: str, quant_config: Any, moe_config: FusedMoEConfig) -> Any:
        method = super()._get_quant_method(prefix, quant_config, moe_config)
        self._on_backend(method, moe_config, prefix)
        return method

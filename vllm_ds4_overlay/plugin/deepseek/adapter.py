"""Builds the experts that vLLM's V4 and V4.1 classes share to the plan, and finds their layers."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, ClassVar, cast

from vllm_ds4_overlay.models.base import Model
from vllm_ds4_overlay.models.decoder.model import GROUPS
from vllm_ds4_overlay.plugin.adapter import Adapter
from vllm_ds4_overlay.plugin.hooks import Hooks
from vllm_ds4_overlay.sharding.plan import HEADS, SHARED

if TYPE_CHECKING:
    from torch.nn import Module
    from vllm.config import ModelConfig, VllmConfig
    from vllm.models.deepseek_v4.nvidia.model import DeepseekV4DecoderLayer

    from vllm_ds4_overlay.plugin.builder import Builder

V4_MODEL = "vllm.models.deepseek_v4.nvidia.model"
UNTIL_PLANNED = "vLLM's V4 layers take their sizes from a plan that a plugin can supply"
EXPERT_HOOKS = Hooks(until=UNTIL_PLANNED)


@EXPERT_HOOKS.wrap(
    f"{V4_MODEL}:DeepseekV4MLP.__init__",
    reason="it pads the shared expert only when that is whole FP8 blocks",
)
def _shared_expert(
    builder: Builder, original: Callable[..., None], layer: Module, **arguments: object
) -> None:
    original(layer, **arguments | {"intermediate_size": builder.plan.virtual(SHARED)})


@EXPERT_HOOKS.wrap(f"{V4_MODEL}:FusedMoEFactory", reason="it divides the expert width evenly")
def _routed_experts(
    builder: Builder, original: Callable[..., Module], **arguments: object
) -> Module:
    return original(**arguments | builder.expert_arguments())


class DeepseekAdapter(Adapter):
    # The vocabulary and the expert width size other things too, so only the layers get those.
    PADDED_KEYS: ClassVar = {"num_attention_heads": HEADS, "o_groups": GROUPS}
    SHARED_PARAMETERS = ("embed_tokens.weight", "lm_head.weight", "shared_head.head.weight")

    def scales_are_exponents(self, model_config: ModelConfig) -> bool | None:
        if model_config.quantization != "deepseek_v4_fp8":
            return None
        return getattr(model_config.hf_config, "expert_dtype", "fp4") == "fp4"

    def decoder_layers(self, module: Module) -> dict[int, Module]:
        from vllm.model_executor.models.utils import extract_layer_index

        kind = pkgutil.resolve_name(f"{self.PACKAGE}model:DeepseekV4DecoderLayer")
        layers = (layer for layer in module.modules() if isinstance(layer, kind))
        return {extract_layer_index(layer.attn.prefix): layer for layer in layers}

    def local_experts(self, layer: Module) -> Iterable[int]:
        moe = cast("DeepseekV4DecoderLayer", layer).ffn
        if moe.use_native_mega_moe:
            slots: Iterable[int] = range(moe.physical_expert_start, moe.physical_expert_end)
        else:
            local = moe.experts.routed_experts.expert_map_manager.map_global_to_local
            slots = (slot for slot in range(moe.n_physical_experts) if local(slot) >= 0)
        return [slot % moe.n_logical_experts for slot in slots]  # spare slots repeat from expert 0

    def check_draft(
        self, layers: Mapping[int, Module], model: Model, vllm_config: VllmConfig
    ) -> None:
        from vllm_ds4_overlay.plugin.deepseek.draft_check import check_built_draft

        theta = vllm_config.model_config.hf_config.rope_theta
        check_built_draft(cast("Mapping[int, DeepseekV4DecoderLayer]", layers), model, theta)

"""The sizes and formats of a DeepSeek V4 checkpoint."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.models.base import Config, Miniature
from vllm_ds4_overlay.models.decoder import config as shared
from vllm_ds4_overlay.models.decoder.model import Decoder, read_fields
from vllm_ds4_overlay.models.deepseek_v4 import config as keys
from vllm_ds4_overlay.models.deepseek_v4 import releases, tensors, tiny
from vllm_ds4_overlay.sharding.storage import Format
from vllm_ds4_overlay.sharding.tensors import TensorSpec

BLOCK_SIZE = 256


@dataclass(frozen=True, kw_only=True)
class DeepseekV4(Decoder):
    NAME, KEY = "DeepSeek V4", "v4"
    RELEASES = releases.RELEASES
    PARSER, BLOCK_SIZE = "deepseek_v4", BLOCK_SIZE
    MINIATURE = Miniature(tiny.tiny_config, keys.cut_to)

    num_hash_layers: int

    matches = staticmethod(shared.has_sizes)
    needs_plan = staticmethod(shared.needs_plan)
    draft_fault = staticmethod(keys.draft_fault)

    @staticmethod
    def draft_in(config: Config) -> Draft | None:
        return keys.read_draft(config)[0]

    @classmethod
    def from_config(cls, config: Config) -> Self:
        if "o_groups" not in config:
            names = str(config.get("architectures") or config.get("model_type"))
            raise BadInputError(f"config: this is not DeepSeek V4, but {names[:80]}")
        fields = read_fields(config, *keys.read_draft(config))
        experts, kinds = fields["expert_format"], shared.read_list(config, "mlp_layer_types")
        mixed = keys.keeps_mxfp4_draft(config) and experts is Format.NVFP4
        return cls(
            **fields,
            config=config,
            compress_ratios=keys.read_ratios(config)[0],
            draft_expert_format=Format.MXFP4 if mixed else experts,
            num_hash_layers=(
                kinds.count("hash_moe") if kinds else shared.read_size(config, "num_hash_layers", 0)
            ),
        )

    @cached_property
    def target_tensors(self) -> tuple[TensorSpec, ...]:
        return tuple(tensors.target_tensors(self, self.num_hash_layers))

    @cached_property
    def draft_tensors(self) -> tuple[TensorSpec, ...]:
        return tuple(tensors.draft_tensors(self.of_draft))

    def corrections(self, target: Format, draft: Format | None) -> dict[str, Any]:
        return keys.corrections(self.config, self.expert_format, target, draft)

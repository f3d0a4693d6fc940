"""The sizes and formats of a DeepSeek V4 checkpoint, and all that the package asks of them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.hardware.cards import Capability
from vllm_ds4_overlay.models.base import Config, Model, TensorNames, config_size
from vllm_ds4_overlay.models.deepseek_v4 import config as keys
from vllm_ds4_overlay.models.deepseek_v4 import releases, tensors, tiny
from vllm_ds4_overlay.models.deepseek_v4.tensors import GROUP_OUTPUT, GROUPS, QUERY
from vllm_ds4_overlay.policy import deepseek_v4
from vllm_ds4_overlay.sharding.plan import (
    HEADS,
    ROUTED,
    SHARED,
    VOCAB,
    VOCAB_ALIGNMENT,
    Dimension,
    Group,
)
from vllm_ds4_overlay.sharding.storage import SCALE_GROUP, Format
from vllm_ds4_overlay.sharding.tensors import TensorSpec

if TYPE_CHECKING:  # every vLLM process imports this module, and few of them estimate
    from vllm_ds4_overlay.estimate.kv_cache import LayerCache
    from vllm_ds4_overlay.estimate.workspaces import Workspaces

_PLAIN_ALIGNMENT = 32  # keeps rows of unquantized weights whole for vectorised kernels
_MAX_KERNEL_HEADS = 128  # the most that FlashMLA and FlashInfer take on one rank
_PLAIN_SIZES = (
    *("num_attention_heads", "o_groups", "hidden_size", "vocab_size", "head_dim", "q_lora_rank"),
    *("o_lora_rank", "qk_rope_head_dim", "sliding_window", "max_position_embeddings", "hc_mult"),
    *("index_n_heads", "index_head_dim", "index_topk", "num_experts_per_tok"),
    "moe_intermediate_size",
)


@dataclass(frozen=True, kw_only=True)
class DeepseekV4(Model):
    NAME, KEY = "DeepSeek V4", "v4"
    RELEASES = releases.RELEASES
    TENSOR_NAMES = TensorNames(
        embedding="embed.weight",
        draft_prefix="mtp.",
        draft_marks={
            ".main_proj.": Draft.DSPARK,
            ".markov_head.": Draft.DSPARK,
            ".e_proj.": Draft.MTP,
        },
        first_expert=".ffn.experts.0.w1.",
        # A vision tower, and a draft's copies of what it shares with the target.
        foreign=re.compile(
            r"vision\.|aligner\.|image_|mtp\.\d+\.(emb\.tok_emb|embed|head)\.weight$"
        ),
    )
    TARGET_CLASS, WRAPPER_CLASS = "DeepseekV4ForCausalLM", "DeepseekV4ForConditionalGeneration"
    DRAFT_CLASSES: ClassVar = {"DeepSeekV4MTPModel": Draft.MTP, "DSparkDraftModel": Draft.DSPARK}
    # The vocabulary and the expert width size other things too, so only the layers get those.
    PADDED_KEYS: ClassVar = {"num_attention_heads": HEADS, "o_groups": GROUPS}
    PARSER, BLOCK_SIZE = "deepseek_v4", deepseek_v4.BLOCK_SIZE
    PARSER_MODULE = "vllm_ds4_overlay.plugin.deepseek_v4.parsers"
    ADAPTER = "vllm_ds4_overlay.plugin.deepseek_v4.adapter:DeepseekV4Adapter"

    num_attention_heads: int
    o_groups: int
    head_dim: int
    q_lora_rank: int
    o_lora_rank: int
    qk_rope_head_dim: int
    sliding_window: int  # of the uncompressed attention that every layer has
    compress_ratios: tuple[int, ...]  # each target layer's KV compression; 0 is none
    index_n_heads: int
    index_head_dim: int
    index_topk: int
    hc_mult: int  # the residual streams of the hyper-connections
    moe_intermediate_size: int
    shared_width: int
    num_hash_layers: int
    dspark_markov_rank: int
    fp8_block: int | None  # of the dense layers
    vision: bool  # its language model has a second routing bias, for image tokens

    matches = staticmethod(keys.matches)
    needs_plan = staticmethod(keys.needs_plan)
    draft_fault = staticmethod(keys.draft_fault)
    cut_to = staticmethod(keys.cut_to)
    check_request = staticmethod(deepseek_v4.check_request)
    tiny_config = staticmethod(tiny.tiny_config)

    @staticmethod
    def draft_in(config: Config) -> Draft | None:
        return keys.read_draft(config)[0]

    @classmethod
    def from_config(cls, config: Config) -> Self:
        def size(key: str, **limits: int) -> int:
            return config_size(key, config.get(key), **limits)

        if "o_groups" not in config:
            names = str(config.get("architectures") or config.get("model_type"))
            raise BadInputError(f"config: this is not DeepSeek V4, but {names[:80]}")
        sizes: dict[str, Any] = {key: size(key) for key in _PLAIN_SIZES}
        if (heads := sizes["num_attention_heads"]) % (groups := sizes["o_groups"]):
            raise BadInputError(f"config: {heads} heads do not fill {groups} o_groups evenly")
        ratios, (draft, stages) = keys.read_ratios(config)[0], keys.read_draft(config)
        inputs = tuple(config.get("dspark_target_layer_ids") or ())
        if not all(type(layer) is int and 0 <= layer < len(ratios) for layer in inputs):
            raise BadInputError("config: dspark_target_layer_ids must be layers of the model")
        block, experts = keys.read_formats(config)
        mixed = keys.keeps_mxfp4_draft(config) and experts is Format.NVFP4
        shared = config_size("n_shared_experts", config.get("n_shared_experts") or 0, 0, 4096)
        kinds = config.get("mlp_layer_types")
        return cls(
            **sizes,
            config=config,
            layers=len(ratios),
            compress_ratios=ratios,
            n_routed_experts=size("n_routed_experts", most=4096),
            shared_width=shared * sizes["moe_intermediate_size"],
            num_hash_layers=kinds.count("hash_moe") if kinds else size("num_hash_layers", least=0),
            draft=draft,
            draft_stages=config_size("the number of draft stages", stages, 0, 16),
            draft_inputs=inputs,
            dspark_markov_rank=size("dspark_markov_rank") if draft is Draft.DSPARK else 0,
            fp8_block=block,
            expert_format=experts,
            draft_expert_format=Format.MXFP4 if mixed else experts,
            vision=bool(config.get("vision_n_layers")),
        )

    @property
    def heads_per_group(self) -> int:
        return self.num_attention_heads // self.o_groups

    @cached_property
    def dimensions(self) -> Mapping[str, Dimension]:
        return self._decoder_dimensions()

    def _decoder_dimensions(self) -> dict[str, Dimension]:
        """Attention is split in whole output groups, since `wo_a` mixes the heads of one group."""

        def attention(per_group: int, **details: Any) -> Dimension:
            return Dimension(self.o_groups * per_group, per_group, **details)

        # The fewest columns of an expert that can be cut off with their scales. MXFP4's group is a
        # whole number of NVFP4's.
        is_fp4 = self.expert_format in (Format.MXFP4, Format.NVFP4)
        routed = SCALE_GROUP.elements if is_fp4 else self.fp8_block or 1
        shared = self.fp8_block or _PLAIN_ALIGNMENT
        return {
            HEADS: attention(
                self.heads_per_group, key="heads", limit=_MAX_KERNEL_HEADS, droppable=True
            ),
            GROUPS: attention(1, key="groups"),
            QUERY: attention(self.heads_per_group * self.head_dim),
            GROUP_OUTPUT: attention(self.o_lora_rank),
            VOCAB: Dimension(self.vocab_size, VOCAB_ALIGNMENT, key="vocabulary"),
            SHARED: Dimension(self.shared_width, shared, Group.SHARED_EXPERT, "shared_width"),
            ROUTED: Dimension(
                self.moe_intermediate_size, routed, Group.ROUTED_EXPERTS, "expert_width"
            ),
        }

    @cached_property
    def target_tensors(self) -> tuple[TensorSpec, ...]:
        return tuple(tensors.target_tensors(self))

    @cached_property
    def draft_tensors(self) -> tuple[TensorSpec, ...]:
        return tuple(tensors.draft_tensors(self))

    def corrections(self, target: Format, draft: Format | None) -> dict[str, Any]:
        return keys.corrections(self.config, self.expert_format, target, draft)

    def kv_caches(self, draft_stages: int, chip: Capability) -> Iterator["LayerCache"]:
        from vllm_ds4_overlay.estimate.deepseek_v4 import kv_caches

        return kv_caches(self, draft_stages, chip)

    def resident_share(self, spec: TensorSpec, tp: int, chip: Capability) -> float:
        from vllm_ds4_overlay.estimate.deepseek_v4 import resident_share

        return resident_share(self, spec, tp, chip)

    def buffer_bytes(self, layers: range, draft: Draft | None, max_batched: int) -> int:
        """RoPE tables, the indexer's choices, and the hidden states that MTP or a stage reads."""
        ratios = self.compress_ratios[layers.start : layers.stop]
        tables = any(ratios) + bool(draft or not all(ratios))
        per_token = 4 * self.index_topk * (2 if draft else 1)
        per_token += (
            2 * self.hc_mult * self.hidden_size * ((draft is Draft.MTP) + (layers.start > 0))
        )
        table = 4 * self.max_position_embeddings * self.qk_rope_head_dim
        return tables * table + per_token * max_batched

    @property
    def workspaces(self) -> type["Workspaces"]:
        from vllm_ds4_overlay.estimate.deepseek_v4 import DeepseekV4Workspaces

        return DeepseekV4Workspaces

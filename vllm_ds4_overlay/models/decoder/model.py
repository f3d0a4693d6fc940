"""The sizes of the shared decoder, and the dimensions of it that ranks divide."""

import re
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.models.base import Config, Model, TensorNames
from vllm_ds4_overlay.models.decoder import config as keys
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

GROUPS, QUERY, GROUP_OUTPUT = "output groups", "query width", "group output width"
_PLAIN_ALIGNMENT = 32  # keeps rows of unquantized weights whole for vectorised kernels
_MAX_KERNEL_HEADS = 128  # the most that FlashMLA and FlashInfer take on one rank
_PLAIN_SIZES = (
    *("num_attention_heads", "o_groups", "hidden_size", "vocab_size", "head_dim", "q_lora_rank"),
    *("o_lora_rank", "qk_rope_head_dim", "sliding_window", "max_position_embeddings", "hc_mult"),
    *("index_n_heads", "index_head_dim", "index_topk", "num_experts_per_tok"),
    "moe_intermediate_size",
)


@dataclass(frozen=True, kw_only=True)
class Decoder(Model):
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
    dspark_markov_rank: int
    fp8_block: int | None  # of the dense layers
    vision: bool  # its language model has a second routing bias, for image tokens

    @staticmethod
    @abstractmethod
    def _read_draft(config: Config) -> tuple[Draft | None, int]:
        """The draft that a checkpoint stores under `mtp.N`, and its number of stages."""

    @classmethod
    def draft_in(cls, config: Config) -> Draft | None:
        return cls._read_draft(config)[0]

    @classmethod
    def _read_fields(cls, config: Config) -> dict[str, Any]:
        """The fields that every architecture reads alike."""
        draft, stages = cls._read_draft(config)
        sizes = {key: keys.size_at(config, key) for key in _PLAIN_SIZES}
        if (heads := sizes["num_attention_heads"]) % (groups := sizes["o_groups"]):
            raise BadInputError(f"config: {heads} heads do not fill {groups} o_groups evenly")
        block, experts = keys.read_formats(config)
        shared = keys.config_size("n_shared_experts", config.get("n_shared_experts") or 0, 0, 4096)
        rank = keys.size_at(config, "dspark_markov_rank") if draft is Draft.DSPARK else 0
        return sizes | {
            "layers": keys.count_layers(config),
            "n_routed_experts": keys.size_at(config, "n_routed_experts", most=4096),
            "shared_width": shared * sizes["moe_intermediate_size"],
            "draft": draft,
            "draft_stages": stages,
            "draft_inputs": keys.read_layers(config, keys.DSPARK_INPUTS),
            "dspark_markov_rank": rank,
            "fp8_block": block,
            "expert_format": experts,
            "vision": bool(config.get("vision_n_layers")),
        }

    @property
    def heads_per_group(self) -> int:
        return self.num_attention_heads // self.o_groups

    @cached_property
    def dimensions(self) -> Mapping[str, Dimension]:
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

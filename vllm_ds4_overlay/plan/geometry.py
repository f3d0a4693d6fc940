"""The sizes and storage formats of a DeepSeek V4 checkpoint, read from its config."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from vllm_ds4_overlay.errors import BadInputError
from vllm_ds4_overlay.plan.storage import SCALE_GROUP

_RATIO_OF_LAYER_TYPE = {
    "sliding_attention": 0,
    "compressed_sparse_attention": 4,
    "heavily_compressed_attention": 128,
}
_FP8_METHODS = ("fp8", "deepseek_v4_fp8")
DRAFT_PATTERN = "mtp.*"  # in the `ignore` of an NVFP4 config: the draft is still MXFP4
_DSPARK_STAGES = 3  # DSpark configs say num_nextn_predict_layers=1 and store three stages


class Format(StrEnum):
    """How a matrix is stored."""

    PLAIN = "plain"  # one float per element
    FP8 = "fp8"  # one byte per element, one scale per square block
    MXFP4 = "mxfp4"  # two elements per byte, one E8M0 scale per 32 columns
    NVFP4 = "nvfp4"  # two elements per byte, one FP8 scale per 16 columns, and one per matrix


_EXPERT_FORMATS = {"fp4": Format.MXFP4, "nvfp4": Format.NVFP4, "fp8": Format.FP8}


class Draft(StrEnum):
    MTP = "mtp"
    DSPARK = "dspark"


@dataclass(frozen=True)
class Geometry:
    hidden: int
    vocab: int
    heads: int
    groups: int
    head_dim: int
    q_rank: int
    o_rank: int
    index_heads: int
    index_head_dim: int
    streams: int  # hyper-connection residual streams
    experts: int
    experts_per_token: int
    expert_width: int
    shared_width: int
    hash_layers: int
    ratios: tuple[int, ...]  # each target layer's KV compression; 0 is none
    draft_ratios: tuple[int, ...]  # the entries past the target's, which may be too few
    draft: Draft | None
    draft_stages: int
    dspark_inputs: int
    markov_rank: int
    fp8_block: int | None
    expert_format: Format
    draft_expert_format: Format
    vision: bool  # its language model has a second routing bias, for image tokens

    @property
    def layers(self) -> int:
        return len(self.ratios)

    @property
    def heads_per_group(self) -> int:
        return self.heads // self.groups

    @property
    def dense_format(self) -> Format:
        return Format.FP8 if self.fp8_block else Format.PLAIN

    @property
    def expert_unit(self) -> int:
        """The fewest columns of a routed expert that can be cut off with their scales."""
        if self.expert_format in (Format.MXFP4, Format.NVFP4):
            return SCALE_GROUP.elements  # a whole number of NVFP4's groups too
        return self.fp8_block or 1

    @property
    def of_draft(self) -> "Geometry":
        """The same sizes, with the format that the draft's experts have."""
        return replace(self, expert_format=self.draft_expert_format)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Geometry":
        """Read `config.json`, as released or as transformers rewrites it."""
        _check_architecture(config)
        heads, groups = _size(config, "num_attention_heads"), _size(config, "o_groups")
        if heads % groups:
            raise BadInputError(f"config: {heads} heads do not fill {groups} o_groups evenly")
        ratios, draft_ratios = read_ratios(config)
        width = _size(config, "moe_intermediate_size")
        draft, stages = read_draft(config)
        block, expert_format = _formats(config)
        mixed = keeps_mxfp4_draft(config) and expert_format is Format.NVFP4
        return cls(
            hidden=_size(config, "hidden_size"),
            vocab=_size(config, "vocab_size"),
            heads=heads,
            groups=groups,
            head_dim=_size(config, "head_dim"),
            q_rank=_size(config, "q_lora_rank"),
            o_rank=_size(config, "o_lora_rank"),
            index_heads=_size(config, "index_n_heads"),
            index_head_dim=_size(config, "index_head_dim"),
            streams=_size(config, "hc_mult"),
            experts=_size(config, "n_routed_experts"),
            experts_per_token=_size(config, "num_experts_per_tok"),
            expert_width=width,
            shared_width=width * (config.get("n_shared_experts") or 0),
            hash_layers=(
                config["mlp_layer_types"].count("hash_moe")
                if config.get("mlp_layer_types")
                else _size(config, "num_hash_layers", least=0)
            ),
            ratios=ratios,
            draft_ratios=draft_ratios,
            draft=draft,
            draft_stages=stages,
            dspark_inputs=len(config.get("dspark_target_layer_ids") or ()),
            markov_rank=_size(config, "dspark_markov_rank") if draft is Draft.DSPARK else 0,
            fp8_block=block,
            expert_format=expert_format,
            draft_expert_format=Format.MXFP4 if mixed else expert_format,
            vision=bool(config.get("vision_n_layers")),
        )


def read_draft(config: Mapping[str, Any]) -> tuple[Draft | None, int]:
    """The draft that a checkpoint stores under `mtp.N`, and its number of stages."""
    if config.get("dspark_target_layer_ids"):
        return Draft.DSPARK, config.get("n_mtp_layers") or _DSPARK_STAGES
    stages = config.get("num_nextn_predict_layers") or 0
    return (Draft.MTP if stages else None), stages


def has_other_quantization(config: Mapping[str, Any]) -> bool:
    quantization = config.get("quantization_config")
    return isinstance(quantization, dict) and quantization.get("quant_method") not in _FP8_METHODS


def keeps_mxfp4_draft(config: Mapping[str, Any]) -> bool:
    """NVIDIA's conversion to NVFP4 leaves the draft as it was released."""
    quantization = config.get("quantization_config") or {}
    ignored = quantization.get("ignore") or ()
    return bool(quantization.get("moe_quant_algo")) and DRAFT_PATTERN in ignored


def _check_architecture(config: Mapping[str, Any]) -> None:
    names = str(config.get("architectures") or config.get("model_type"))
    if "v41" in names.lower():
        raise BadInputError("DeepSeek V4.1 is another architecture than V4, and has no shard plan")
    if "o_groups" not in config:
        raise BadInputError(f"config: this is not DeepSeek V4, but {names[:80]}")


def _size(config: Mapping[str, Any], key: str, least: int = 1) -> int:
    value = config.get(key)
    if type(value) is not int or value < least:
        raise BadInputError(f"config: {key} must be a whole number from {least} up, not {value!r}")
    return value


def read_ratios(config: Mapping[str, Any]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The KV compression of the target's layers, and the entries that follow for the draft's."""
    layers = _size(config, "num_hidden_layers")
    listed = list(config.get("compress_ratios") or ())
    # vLLM builds from layer_types, so they win where a config has both.
    typed = [_RATIO_OF_LAYER_TYPE.get(kind, kind) for kind in config.get("layer_types") or ()]
    ratios = typed + listed[len(typed) :]
    if len(ratios) < layers or any(r not in _RATIO_OF_LAYER_TYPE.values() for r in ratios[:layers]):
        raise BadInputError(f"config: compress_ratios must give 0, 4 or 128 for {layers} layers")
    return tuple(ratios[:layers]), tuple(ratios[layers:])


def _formats(config: Mapping[str, Any]) -> tuple[int | None, Format]:
    quantization = config.get("quantization_config")
    if not quantization:
        return None, Format.PLAIN
    method, block = quantization.get("quant_method"), quantization.get("weight_block_size")
    # SGLang's FP8 conversion drops expert_dtype, which otherwise defaults to FP4.
    usual = "fp8" if config.get("model_type") == "deepseek_ref" else "fp4"
    experts = str(quantization.get("moe_quant_algo") or config.get("expert_dtype", usual)).lower()
    square = isinstance(block, list) and len(block) == 2 and block[0] == block[1]
    if method not in _FP8_METHODS or not square or experts not in _EXPERT_FORMATS:
        raise BadInputError(
            f"config: quantization {method!r} with blocks {block} and {experts!r} experts has no "
            "shard plan; use a checkpoint with MXFP4, NVFP4, block-FP8 or unquantized experts"
        )
    return block[0], _EXPERT_FORMATS[experts]

"""Reads and rewrites a DeepSeek V4.1 config, which is nested as released and flat inside vLLM."""

from dataclasses import dataclass
from typing import Any

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.base.errors import BadInputError, NoPlanError
from vllm_ds4_overlay.models.base import Config
from vllm_ds4_overlay.models.decoder import config as shared
from vllm_ds4_overlay.models.decoder.config import DSPARK_INPUTS, read_layers, read_list, size_at
from vllm_ds4_overlay.models.deepseek_v41.releases import IMAGE_TOKEN_ID
from vllm_ds4_overlay.sharding.plan import Parallelism
from vllm_ds4_overlay.sharding.storage import MXFP8_BLOCK, Format

_TEXT = "text_config"
_RATIOS = (0, 1, 2)
_LAYER_LISTS = ("kv_source_layer_ids", "index_source_layer_ids", "engram_layer_ids")
# vLLM's flat names for the keys of `vision_config`, with its defaults.
_VISION_KEYS = {
    "vision_n_layers": ("num_hidden_layers", 0),
    "vision_dim": ("hidden_size", 1024),
    "vision_n_heads": ("num_attention_heads", 16),
    "vision_inter_dim": ("intermediate_size", 2816),
    "vision_patch_size": ("patch_size", 14),
    "vision_downsample_ratio": ("downsample_ratio", 3),
}
# Engram hashes tokens in lower case and with all white space alike, which merges this many bytes.
_MERGED_BYTES = 26 + 3


@dataclass(frozen=True)
class Engram:
    rows: tuple[tuple[int, int], ...]  # each layer that has a table, and the table's rows
    heads: int  # of all n-gram sizes together; each owns a run of a table's rows
    head_dim: int


@dataclass(frozen=True)
class VisionTower:
    n_layers: int
    dim: int
    n_heads: int
    inter_dim: int
    patch_size: int
    downsample_ratio: int


def matches(config: Config) -> bool:
    return "v41" in str(config.get("architectures") or config.get("model_type")).lower()


def flatten(config: Config) -> dict[str, Any]:
    """As vLLM's config class has it: a key at the top wins, as `--hf-overrides` needs."""
    text, vision, quantization = (
        part if isinstance(part := config.get(key), dict) else {}
        for key in (_TEXT, "vision_config", "quantization_config")
    )
    implied = {name: vision.get(key, usual) for name, (key, usual) in _VISION_KEYS.items()}
    return {**implied, "expert_dtype": quantization.get("expert_dtype", "fp4"), **text, **config}


def with_text(config: Config, changes: Config) -> dict[str, Any]:
    """The config in its own form, with these keys of the language model replaced."""
    if not isinstance(config.get(_TEXT), dict):
        return {**config, **changes}
    kept = {key: value for key, value in config.items() if key not in changes}
    return kept | {_TEXT: {**config[_TEXT], **changes}}


def needs_plan(config: Config, parallel: Parallelism) -> bool:
    flat = flatten(config)
    return shared.has_sizes(flat) and shared.needs_plan(flat, parallel, uneven_experts=False)


def read_draft(config: Config) -> tuple[Draft | None, int]:
    flat = flatten(config)
    if not read_list(flat, DSPARK_INPUTS):
        return None, 0
    stages = flat.get("n_mtp_layers") or flat.get("num_nextn_predict_layers") or 3
    return Draft.DSPARK, shared.read_stages(stages)


def read_ratios(flat: Config) -> tuple[int, ...]:
    layers = shared.count_layers(flat)
    ratios = tuple(read_list(flat, "compress_ratios"))[:layers]
    if len(ratios) < layers or any(type(r) is not int or r not in _RATIOS for r in ratios):
        raise BadInputError(f"config: compress_ratios must give 0, 1 or 2 for {layers} layers")
    return ratios


def read_sources(flat: Config) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The layers that write a compressed KV cache, and those that choose keys from one."""
    ratios, (kv, index) = read_ratios(flat), (read_layers(flat, key) for key in _LAYER_LISTS[:2])
    for layer, ratio in enumerate(ratios):
        source = max((n for n in kv if n <= layer), default=None)
        if (ratio or layer in (*kv, *index)) and not (
            source in index and ratios[source] == ratio > 0
        ):
            raise BadInputError(
                f"config: layer {layer} has no layer of its compress ratio to read from in "
                "kv_source_layer_ids and index_source_layer_ids"
            )
    if not kv:
        raise BadInputError("config: kv_source_layer_ids must name a layer")
    return kv, index


def read_engram(flat: Config) -> Engram:
    if not (layers := read_layers(flat, "engram_layer_ids")):
        return Engram((), 0, 0)
    rows = read_list(flat, "engram_num_embeddings")
    if len(rows) != len(layers):
        raise BadInputError("config: engram_num_embeddings needs a number for each Engram layer")
    rows = [shared.config_size("engram_num_embeddings", count, most=1 << 31) for count in rows]
    orders = size_at(flat, "engram_max_ngram_size", 2, 64) - 1
    heads, width = (size_at(flat, key) for key in ("engram_n_heads", "engram_head_dim"))
    return Engram(tuple(zip(layers, rows, strict=True)), orders * heads, width)


def read_vision(flat: Config) -> VisionTower:
    least = {key: min(usual, 1) for key, (_, usual) in _VISION_KEYS.items()}
    return VisionTower(*(size_at(flat, key, least[key], most=1 << 16) for key in least))


def check_formats(flat: Config) -> None:
    """Only the released formats have been verified."""
    quantization = shared.read_quantization(flat)
    mixed = quantization.get("ignored_layers") or quantization.get("modules_to_not_convert")
    tables = quantization.get("engram_embed_quant", "fp8")
    if shared.read_formats(flat) != (MXFP8_BLOCK, Format.MXFP4) or tables != "fp8" or mixed:
        raise NoPlanError(
            "config: DeepSeek V4.1 has a shard plan only as released, with MXFP4 experts, FP8 "
            "Engram tables and all dense layers in FP8 blocks of 32 x 32; use that checkpoint"
        )


def draft_fault(config: Config) -> str | None:
    flat = flatten(config)
    layers, stages = len(read_ratios(flat)), read_draft(config)[1]
    but = "a draft has no compressed cache to read"
    return shared.compressed_stage(flat["compress_ratios"][layers:][:stages], layers, but)


def with_tokenizer(config: Config, size: int) -> dict[str, Any]:
    """vLLM counts the tokens that Engram tells apart. An id past `size` leaves a gap, one more."""
    distinct = size - _MERGED_BYTES + (size <= IMAGE_TOKEN_ID)
    return with_text(config, {"engram_compressed_vocab_size": distinct})


def cut_to(config: Config, layers: int) -> dict[str, Any]:
    """Keeps the first layer of each kind, then the first of the others, and the draft."""
    flat = flatten(config)
    ratios, (kv, index) = read_ratios(flat), read_sources(flat)
    tables, taps = dict(read_engram(flat).rows), len(read_list(flat, DSPARK_INPUTS))
    candidates, total = flat.get("candidate_source_layer_id", -1), len(ratios)
    kinds = [[0], tables, [n for n in index if n not in kv], [n for n in kv if n == candidates]]
    kinds += [[n for n in kv if ratios[n] == ratio] for ratio in _RATIOS]
    needed = {min(kind) for kind in kinds if kind}
    if not (least := max(len(needed), taps)) <= layers <= total:
        raise BadInputError(f"--layers must be {least} to {total} for this model")
    kept = sorted(sorted(range(total), key=lambda n: n not in needed)[:layers])
    changes: dict[str, Any] = {
        key: [kept.index(n) for n in read_layers(flat, key) if n in kept] for key in _LAYER_LISTS
    }
    changes |= {
        "num_hidden_layers": layers,
        "compress_ratios": [ratios[n] for n in kept] + flat["compress_ratios"][total:],
        "candidate_source_layer_id": kept.index(candidates) if candidates in kept else -1,
        "engram_num_embeddings": [rows for n, rows in tables.items() if n in kept],
        DSPARK_INPUTS: list(range(layers - taps, layers)),
    }
    return with_text(config, changes)

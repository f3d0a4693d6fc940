"""Reads and rewrites the keys of a DeepSeek V4 config that take more than a lookup."""

from typing import Any

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.models.base import Config
from vllm_ds4_overlay.models.decoder import config as shared
from vllm_ds4_overlay.models.decoder.config import DSPARK_INPUTS, read_list, read_quantization
from vllm_ds4_overlay.sharding.storage import Format

INDEXED_RATIO = 4  # layers of this ratio overlap their windows and have an indexer
_RATIO_OF_LAYER_TYPE = {
    "sliding_attention": 0,
    "compressed_sparse_attention": INDEXED_RATIO,
    "heavily_compressed_attention": 128,
}
_BY_LAYER = ("compress_ratios", "layer_types", "mlp_layer_types")
_DRAFT_PATTERN = "mtp.*"  # in the `ignore` of an NVFP4 config: the draft is still MXFP4
_DSPARK_STAGES = 3  # DSpark configs say num_nextn_predict_layers=1 and store three stages


def read_ratios(config: Config) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The KV compression of the target's layers, and the entries that follow for the draft's."""
    layers = shared.count_layers(config)
    listed, kinds, _ = (read_list(config, key) for key in _BY_LAYER)
    # vLLM builds from layer_types, so they win where a config has both.
    typed = [_RATIO_OF_LAYER_TYPE.get(str(kind), kind) for kind in kinds]
    ratios = typed + listed[len(typed) :]
    if len(ratios) < layers or any(r not in _RATIO_OF_LAYER_TYPE.values() for r in ratios[:layers]):
        raise BadInputError(f"config: compress_ratios must give 0, 4 or 128 for {layers} layers")
    return tuple(ratios[:layers]), tuple(ratios[layers:])


def read_draft(config: Config) -> tuple[Draft | None, int]:
    if read_list(config, DSPARK_INPUTS):
        return Draft.DSPARK, shared.read_stages(config.get("n_mtp_layers") or _DSPARK_STAGES)
    stages = shared.read_stages(config.get("num_nextn_predict_layers") or 0)
    return (Draft.MTP if stages else None), stages


def draft_fault(config: Config) -> str | None:
    ratios, draft_ratios = read_ratios(config)
    but = "vLLM builds every draft stage uncompressed"
    return shared.compressed_stage(draft_ratios[: read_draft(config)[1]], len(ratios), but)


def keeps_mxfp4_draft(config: Config) -> bool:
    """NVIDIA's conversion to NVFP4 leaves the draft as it was released."""
    quantization = read_quantization(config)
    ignored = read_list(quantization, "ignore")
    return bool(quantization.get("moe_quant_algo")) and _DRAFT_PATTERN in ignored


def corrections(
    config: Config, stated: Format, target: Format, draft: Format | None
) -> dict[str, Any]:
    """Conversion tools leave `expert_dtype`, `moe_quant_algo` or `ignore` as they were."""
    changes: dict[str, Any] = {}
    quantization = dict(config["quantization_config"])
    if target is not stated:
        changes["expert_dtype"] = "fp8" if target is Format.FP8 else "fp4"
        quantization.pop("moe_quant_algo", None)
        quantization |= {"moe_quant_algo": "NVFP4"} if target is Format.NVFP4 else {}
    ignored = read_list(quantization, "ignore")
    kept = draft is Format.MXFP4
    if target is Format.NVFP4 and draft and kept != (_DRAFT_PATTERN in ignored):
        others = [pattern for pattern in ignored if pattern != _DRAFT_PATTERN]
        quantization["ignore"] = others + [_DRAFT_PATTERN] * kept
    changes["quantization_config"] = quantization
    return {key: value for key, value in changes.items() if value != config.get(key)}


def cut_to(config: Config, layers: int) -> dict[str, Any]:
    """Keeps the first layers and the draft. DSpark then reads the last of those layers."""
    total, taps = config.get("num_hidden_layers"), len(read_list(config, DSPARK_INPUTS))
    if type(total) is not int or not max(taps, 1) <= layers <= total:
        raise BadInputError(f"--layers must be {max(taps, 1)} to {total} for this model")
    cut = {**config, "num_hidden_layers": layers}
    for key in _BY_LAYER:
        if listed := read_list(config, key):
            cut[key] = listed[:layers] + listed[total:]
    if config.get("num_hash_layers"):
        cut["num_hash_layers"] = min(shared.size_at(config, "num_hash_layers", 0), layers)
    if taps:
        cut[DSPARK_INPUTS] = list(range(layers - taps, layers))
    return cut

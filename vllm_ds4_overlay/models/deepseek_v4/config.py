"""Reads and rewrites the keys of a DeepSeek V4 config that take more than a lookup."""

from typing import Any

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.base.errors import BadInputError, NoPlanError
from vllm_ds4_overlay.base.units import round_up
from vllm_ds4_overlay.models.base import Config, config_size
from vllm_ds4_overlay.sharding.plan import VOCAB_ALIGNMENT, Parallelism
from vllm_ds4_overlay.sharding.storage import ELEMENT, NVFP4_SCALE_GROUP, SCALE_GROUP, Format

INDEXED_RATIO = 4  # layers of this ratio overlap their windows and have an indexer
_RATIO_OF_LAYER_TYPE = {
    "sliding_attention": 0,
    "compressed_sparse_attention": INDEXED_RATIO,
    "heavily_compressed_attention": 128,
}
_BY_LAYER = ("compress_ratios", "layer_types", "mlp_layer_types")
_DIVIDED = ("moe_intermediate_size", "o_groups", "vocab_size", "n_routed_experts")
_FP8_METHODS = ("fp8", "deepseek_v4_fp8")
_EXPERT_FORMATS = {"fp4": Format.MXFP4, "nvfp4": Format.NVFP4, "fp8": Format.FP8}
_DRAFT_PATTERN = "mtp.*"  # in the `ignore` of an NVFP4 config: the draft is still MXFP4
_DSPARK_STAGES = 3  # DSpark configs say num_nextn_predict_layers=1 and store three stages


def read_list(config: Config, key: str) -> list[Any]:
    """The list under a key, which is empty if the key is absent or null."""
    if not isinstance(value := config.get(key) or [], list | tuple):
        raise BadInputError(f"config: {key} must be a list, not {value!r:.40}")
    return list(value)


def read_quantization(config: Config) -> Config:
    if not isinstance(value := config.get("quantization_config") or {}, dict):
        raise BadInputError(f"config: quantization_config must be an object, not {value!r:.40}")
    return value


def read_stages(stated: object) -> int:
    return config_size("the number of draft stages", stated, 0, 16)


def matches(config: Config) -> bool:
    return all(type(config.get(name)) is int and config[name] > 0 for name in _DIVIDED)


def needs_plan(config: Config, parallel: Parallelism) -> bool:
    width = config["moe_intermediate_size"]
    quantized = read_quantization(config)
    unit = ELEMENT  # vLLM copes by itself with a width that splits an FP8 block
    if quantized.get("weight_block_size") and config.get("expert_dtype", "fp4") == "fp4":
        unit = NVFP4_SCALE_GROUP if quantized.get("moe_quant_algo") else SCALE_GROUP
    remainders = [
        config["o_groups"] % parallel.tp,
        round_up(config["vocab_size"], VOCAB_ALIGNMENT) % parallel.tp,
        0 if quantized else width % parallel.tp,
        (0 if parallel.balanced else config["n_routed_experts"] % parallel.ranks)
        if parallel.expert_parallel
        else width % (parallel.ranks * unit.elements),
    ]
    return parallel.ranks > 1 and any(remainders)


def read_ratios(config: Config) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The KV compression of the target's layers, and the entries that follow for the draft's."""
    layers = config_size("num_hidden_layers", config.get("num_hidden_layers"), most=512)
    listed, kinds, _ = (read_list(config, key) for key in _BY_LAYER)
    # vLLM builds from layer_types, so they win where a config has both.
    typed = [_RATIO_OF_LAYER_TYPE.get(str(kind), kind) for kind in kinds]
    ratios = typed + listed[len(typed) :]
    if len(ratios) < layers or any(r not in _RATIO_OF_LAYER_TYPE.values() for r in ratios[:layers]):
        raise BadInputError(f"config: compress_ratios must give 0, 4 or 128 for {layers} layers")
    return tuple(ratios[:layers]), tuple(ratios[layers:])


def read_draft(config: Config) -> tuple[Draft | None, int]:
    """The draft that a checkpoint stores under `mtp.N`, and its number of stages."""
    if read_list(config, "dspark_target_layer_ids"):
        return Draft.DSPARK, read_stages(config.get("n_mtp_layers") or _DSPARK_STAGES)
    stages = read_stages(config.get("num_nextn_predict_layers") or 0)
    return (Draft.MTP if stages else None), stages


def draft_fault(config: Config) -> str | None:
    ratios, draft_ratios = read_ratios(config)
    for stage, ratio in enumerate(draft_ratios[: read_draft(config)[1]]):
        if ratio != 0:
            return (
                f"compress_ratios[{len(ratios) + stage}] is {ratio} for draft stage mtp.{stage}, "
                "but vLLM builds every draft stage uncompressed. Serve without the draft."
            )
    return None


def read_formats(config: Config) -> tuple[int | None, Format]:
    """The size of the dense layers' FP8 blocks, and the format of the routed experts."""
    if not (quantization := read_quantization(config)):
        return None, Format.PLAIN
    method = quantization.get("quant_method")
    block: Any = quantization.get("weight_block_size")
    # SGLang's FP8 conversion drops expert_dtype, which otherwise defaults to FP4.
    usual = "fp8" if config.get("model_type") == "deepseek_ref" else "fp4"
    experts = str(quantization.get("moe_quant_algo") or config.get("expert_dtype", usual)).lower()
    square = isinstance(block, list) and len(block) == 2 and block[0] == block[1]
    if method not in _FP8_METHODS or not square or experts not in _EXPERT_FORMATS:
        raise NoPlanError(
            f"config: quantization {method!r} with blocks {block} and {experts!r} experts has no "
            "shard plan; use a checkpoint with MXFP4, NVFP4, block-FP8 or unquantized experts"
        )
    return config_size("weight_block_size", block[0]), _EXPERT_FORMATS[experts]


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
    total, taps = config.get("num_hidden_layers"), len(read_list(config, "dspark_target_layer_ids"))
    if type(total) is not int or not max(taps, 1) <= layers <= total:
        raise BadInputError(f"--layers must be {max(taps, 1)} to {total} for this model")
    cut = {**config, "num_hidden_layers": layers}
    for key in _BY_LAYER:
        if listed := read_list(config, key):
            cut[key] = listed[:layers] + listed[total:]
    if config.get("num_hash_layers"):
        cut["num_hash_layers"] = min(
            config_size("num_hash_layers", config["num_hash_layers"], 0), layers
        )
    if taps:
        cut["dspark_target_layer_ids"] = list(range(layers - taps, layers))
    return cut

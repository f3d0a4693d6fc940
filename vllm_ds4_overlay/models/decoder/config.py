"""The keys that V4's and V4.1's configs have in common. Their readers take no nested config."""

from collections.abc import Sequence
from typing import Any

from vllm_ds4_overlay.base.errors import BadInputError, NoPlanError
from vllm_ds4_overlay.base.units import round_up
from vllm_ds4_overlay.models.base import Config
from vllm_ds4_overlay.sharding.plan import VOCAB_ALIGNMENT, Parallelism
from vllm_ds4_overlay.sharding.storage import ELEMENT, NVFP4_SCALE_GROUP, SCALE_GROUP, Format

# These have the same values in the Flash of both.
FLASH_KEYS = {
    "tie_word_embeddings": False,
    "vocab_size": 129280,
    "max_position_embeddings": 1 << 20,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "sliding_window": 128,
    "o_groups": 8,
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "o_lora_rank": 1024,
    "index_head_dim": 128,
    "index_topk": 512,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "hidden_act": "silu",
    "swiglu_limit": 10.0,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
}
YARN = {"factor": 16, "original_max_position_embeddings": 1 << 16, "beta_fast": 32, "beta_slow": 1}

DSPARK_INPUTS = "dspark_target_layer_ids"
_DIVIDED = ("moe_intermediate_size", "o_groups", "vocab_size", "n_routed_experts")
_FP8_METHODS = ("fp8", "deepseek_v4_fp8")
_EXPERT_FORMATS = {"fp4": Format.MXFP4, "nvfp4": Format.NVFP4, "fp8": Format.FP8}


def config_size(key: str, value: object, least: int = 1, most: int = 1 << 24) -> int:
    """The limits are far above any release, and low enough to answer a wrong config at once."""
    if type(value) is not int or not least <= value <= most:
        raise BadInputError(
            f"config: {key} must be a whole number from {least} to {most}, not {value!r:.40}"
        )
    return value


def size_at(config: Config, key: str, least: int = 1, most: int = 1 << 24) -> int:
    return config_size(key, config.get(key), least, most)


def read_list(config: Config, key: str) -> list[Any]:
    """The list under a key, which is empty if the key is absent or null."""
    if not isinstance(value := config.get(key) or [], list | tuple):
        raise BadInputError(f"config: {key} must be a list, not {value!r:.40}")
    return list(value)


def read_quantization(config: Config) -> Config:
    if not isinstance(value := config.get("quantization_config") or {}, dict):
        raise BadInputError(f"config: quantization_config must be an object, not {value!r:.40}")
    return value


def count_layers(config: Config) -> int:
    return size_at(config, "num_hidden_layers", most=512)


def read_layers(config: Config, key: str) -> tuple[int, ...]:
    listed, layers = tuple(read_list(config, key)), count_layers(config)
    if not all(type(n) is int and 0 <= n < layers for n in listed):
        raise BadInputError(f"config: {key} must be layers of the model")
    return listed


def read_stages(stated: object) -> int:
    return config_size("the number of draft stages", stated, 0, 16)


def has_sizes(config: Config) -> bool:
    """Whether it has those that `needs_plan` reads."""
    return all(type(config.get(name)) is int and config[name] > 0 for name in _DIVIDED)


def needs_plan(config: Config, parallel: Parallelism, uneven_experts: bool = True) -> bool:
    """Without `uneven_experts`, expert parallelism stays vLLM's own, whatever their number."""
    width = config["moe_intermediate_size"]
    quantized = read_quantization(config)
    unit = ELEMENT  # vLLM copes by itself with a width that splits an FP8 block
    if quantized.get("weight_block_size") and config.get("expert_dtype", "fp4") == "fp4":
        unit = NVFP4_SCALE_GROUP if quantized.get("moe_quant_algo") else SCALE_GROUP
    uneven_experts &= not parallel.balanced
    remainders = [
        config["o_groups"] % parallel.tp,
        round_up(config["vocab_size"], VOCAB_ALIGNMENT) % parallel.tp,
        0 if quantized else width % parallel.tp,
        (config["n_routed_experts"] % parallel.ranks if uneven_experts else 0)
        if parallel.expert_parallel
        else width % (parallel.ranks * unit.elements),
    ]
    return parallel.ranks > 1 and any(remainders)


def compressed_stage(draft_ratios: Sequence[Any], layers: int, but: str) -> str | None:
    """Names the first stage of a draft that the config compresses, and says why none can be."""
    for stage, ratio in enumerate(draft_ratios):
        if ratio != 0:
            return (
                f"compress_ratios[{layers + stage}] is {ratio} for draft stage mtp.{stage}, "
                f"but {but}. Serve without the draft."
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

"""The configs of DeepSeek's own releases, so that they plan and rehearse with no download."""

from typing import Any

from vllm_ds4_overlay.models.decoder.config import FLASH_KEYS, YARN

_PUBLISHER = "deepseek-ai/"
FLASH, FLASH_0731 = f"{_PUBLISHER}DeepSeek-V4-Flash", f"{_PUBLISHER}DeepSeek-V4-Flash-0731"

_FLASH_RATIOS = [0, 0, *[4, 128] * 20, 4]
_FLASH: dict[str, Any] = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "torch_dtype": "bfloat16",
    "bos_token_id": 0,
    "eos_token_id": 1,
    **FLASH_KEYS,
    "rms_norm_eps": 1e-6,
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "num_hash_layers": 3,
    "num_nextn_predict_layers": 1,
    "compress_ratios": [*_FLASH_RATIOS, 0],
    "q_lora_rank": 1024,
    "index_n_heads": 64,
    "rope_scaling": {"type": "yarn", **YARN},
    "n_routed_experts": 256,
    "moe_intermediate_size": 2048,
    "expert_dtype": "fp4",
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "weight_block_size": [128, 128],
    },
}
_PRO = _FLASH | {
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "compress_ratios": [128, 128, *[4, 128] * 29, 4, 0],
    "o_groups": 16,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "index_topk": 1024,
    "n_routed_experts": 384,
    "moe_intermediate_size": 3072,
    "routed_scaling_factor": 2.5,
}
_FLASH_DSPARK = _FLASH | {
    "compress_ratios": [*_FLASH_RATIOS, 0, 0, 0],
    "dspark_target_layer_ids": [40, 41, 42],
    "dspark_markov_rank": 256,
    "dspark_block_size": 5,
    "dspark_noise_token_id": 128799,
}
RELEASES = {
    FLASH: _FLASH,
    FLASH_0731: _FLASH_DSPARK,
    f"{_PUBLISHER}DeepSeek-V4-Flash-DSpark": _FLASH_DSPARK,
    f"{_PUBLISHER}DeepSeek-V4-Pro": _PRO,
}

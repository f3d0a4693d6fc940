"""The config of DeepSeek's own release, so that it plans and rehearses with no download."""

from typing import Any

from vllm_ds4_overlay.models.decoder.config import FLASH_KEYS, YARN

FLASH = "deepseek-ai/DeepSeek-V4.1-Flash"
IMAGE_TOKEN, IMAGE_TOKEN_ID = "<\uff5cdeepseek_image\uff5c>", 129264

_TEXT = {
    **FLASH_KEYS,
    "model_type": "deepseek_v41_text",
    "rms_norm_eps": 1e-20,
    "hidden_size": 5120,
    "num_hidden_layers": 40,
    "compress_ratios": [0] * 2 + [2] * 18 + [1] * 20 + [0] * 3,
    "kv_source_layer_ids": [2, 8, 14, 20],
    "q_lora_rank": 1280,
    "index_source_layer_ids": [2, 8, 14, *range(20, 40, 4)],
    "index_n_heads": 32,
    "candidate_source_layer_id": 20,
    "candidate_topk_blocks": 2048,
    "candidate_block_size": 8,
    "rope_scaling": {"rope_type": "yarn", **YARN},
    "n_routed_experts": 384,
    "moe_intermediate_size": 2304,
    "engram_layer_ids": [1, 14],
    "engram_num_embeddings": [384_006_168, 384_016_682],
    "engram_vocab_size": 16_000_000,
    "engram_compressed_vocab_size": 99092,
    "engram_max_ngram_size": 4,
    "engram_n_heads": 8,
    "engram_head_dim": 256,
    "engram_pad_token_id": 2,
    "num_nextn_predict_layers": 3,
    "dspark_target_layer_ids": [37, 38, 39],
    "dspark_n_routed_experts": 128,
    "dspark_num_experts_per_tok": 3,
    "dspark_markov_rank": 256,
    "dspark_block_size": 5,
    "dspark_noise_token_id": 128799,
}
_VISION = {
    "model_type": "deepseek_v41_vision",
    "num_hidden_layers": 32,
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_attention_heads": 16,
    "rope_theta": 10000,
    "patch_size": 14,
    "downsample_ratio": 3,
    "max_image_tokens": 1024,
    "min_pixels": 295936,
}
RELEASES: dict[str, dict[str, Any]] = {
    FLASH: {
        "architectures": ["DeepseekV41ForCausalLM"],
        "model_type": "deepseek_v41",
        "dtype": "bfloat16",
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": 2,
        "image_token_id": IMAGE_TOKEN_ID,
        "text_config": _TEXT,
        "vision_config": _VISION,
        "quantization_config": {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "scale_fmt": "ue8m0",
            "weight_block_size": [32, 32],
            "expert_dtype": "fp4",
        },
    }
}

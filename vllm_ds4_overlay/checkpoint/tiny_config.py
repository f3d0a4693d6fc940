"""The config of the tiny checkpoint: small wherever the size plays no part in sharding."""

from typing import Any

from vllm_ds4_overlay.plan.geometry import Draft


def tiny_config(draft: Draft = Draft.MTP, **overrides: Any) -> dict[str, Any]:
    """Flash's heads, groups and expert width, and a vocabulary that divides as badly as Flash's.

    The model is smooth: every expert is active and the indexer keeps every key. With real top-k
    choices, rounding flips one now and then, and no tight bound on the error would hold.
    """
    ratios = [0, 4, 128, 4]
    config: dict[str, Any] = {
        "architectures": ["DeepseekV4ForCausalLM"],
        "model_type": "deepseek_v4",
        "torch_dtype": "bfloat16",
        "bos_token_id": 0,
        "eos_token_id": 1,
        "tie_word_embeddings": False,
        "vocab_size": 640,
        "hidden_size": 256,
        "num_hidden_layers": len(ratios),
        "num_hash_layers": 2,
        "num_nextn_predict_layers": 1,
        "rms_norm_eps": 1e-6,
        "hc_mult": 4,
        "hc_eps": 1e-6,
        "hc_sinkhorn_iters": 20,
        # Attention
        "num_attention_heads": 64,
        "num_key_value_heads": 1,
        "o_groups": 8,
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "q_lora_rank": 128,
        "o_lora_rank": 128,
        "sliding_window": 128,
        "compress_ratios": [*ratios, 0],
        "index_n_heads": 8,
        "index_head_dim": 128,
        "index_topk": 512,
        "max_position_embeddings": 2048,
        "rope_theta": 10000,
        "compress_rope_theta": 160000,
        "rope_scaling": {
            "type": "yarn",
            "factor": 16,
            "original_max_position_embeddings": 128,
            "beta_fast": 32,
            "beta_slow": 1,
        },
        # Experts
        "moe_intermediate_size": 2048,
        "n_routed_experts": 8,
        "num_experts_per_tok": 8,
        "n_shared_experts": 1,
        "hidden_act": "silu",
        "swiglu_limit": 10.0,
        "scoring_func": "sqrtsoftplus",
        "topk_method": "noaux_tc",
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.5,
        "expert_dtype": "fp4",
        "quantization_config": {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "fmt": "e4m3",
            "scale_fmt": "ue8m0",
            "weight_block_size": [128, 128],
        },
    }
    if draft is Draft.DSPARK:
        config |= {
            "compress_ratios": [*ratios, 0, 0, 0],
            "dspark_target_layer_ids": [1, 2, 3],
            "dspark_block_size": 5,
            "dspark_markov_rank": 256,
            "dspark_noise_token_id": 7,
        }
    return {key: value for key, value in (config | overrides).items() if value is not None}

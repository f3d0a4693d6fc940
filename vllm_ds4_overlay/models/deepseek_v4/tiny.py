"""The config of the tiny checkpoint: small wherever the size plays no part in sharding."""

from copy import deepcopy
from typing import Any

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.models.deepseek_v4.releases import FLASH, RELEASES


def tiny_config(draft: Draft | None = None, **overrides: Any) -> dict[str, Any]:
    """Flash's heads, groups and expert width, and a vocabulary that divides as badly as Flash's.

    The model is smooth: every expert is active and the indexer keeps every key. With real top-k
    choices, rounding flips one now and then, and no tight bound on the error would hold.
    """
    ratios = [0, 4, 128, 4]
    flash = RELEASES[FLASH]
    config = deepcopy(flash) | {
        "vocab_size": 640,
        "hidden_size": 256,
        "num_hidden_layers": len(ratios),
        "num_hash_layers": 2,
        "compress_ratios": [*ratios, 0],
        "q_lora_rank": 128,
        "o_lora_rank": 128,
        "index_n_heads": 16,
        "max_position_embeddings": 2048,
        "rope_scaling": flash["rope_scaling"] | {"original_max_position_embeddings": 128},
        "n_routed_experts": 8,
        "num_experts_per_tok": 8,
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

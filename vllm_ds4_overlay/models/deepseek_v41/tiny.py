"""The config of the tiny checkpoint: small wherever the size plays no part in sharding."""

from copy import deepcopy
from typing import Any

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.models.deepseek_v41.config import flatten, with_text, with_tokenizer
from vllm_ds4_overlay.models.deepseek_v41.releases import FLASH, RELEASES


def tiny_config(draft: Draft | None = None, **overrides: Any) -> dict[str, Any]:
    """The release's heads, groups, expert width and hash heads, and one layer of each kind.

    As in V4's, every expert is active, and a short prompt's keys are all kept.
    """
    if draft is Draft.MTP:
        raise BadInputError("DeepSeek V4.1 has no MTP draft; use --draft dspark")
    config = deepcopy(RELEASES[FLASH])
    config["vision_config"] |= {
        "num_hidden_layers": 1,
        "hidden_size": 256,
        "intermediate_size": 128,
        "max_image_tokens": 16,
        "min_pixels": 1764,
    }
    small = {
        "vocab_size": 640,
        "hidden_size": 256,
        "num_hidden_layers": 5,
        "compress_ratios": [0, 2, 2, 1, 1, 0, 0, 0],
        "kv_source_layer_ids": [1, 3],
        "index_source_layer_ids": [1, 3, 4],
        "candidate_source_layer_id": 3,
        "q_lora_rank": 128,
        "o_lora_rank": 128,
        "index_n_heads": 8,
        "max_position_embeddings": 2048,
        "rope_scaling": flatten(config)["rope_scaling"] | {"original_max_position_embeddings": 128},
        "n_routed_experts": 6,
        "engram_layer_ids": [1, 2],
        "engram_vocab_size": 100,
        "engram_num_embeddings": [3828, 7078],  # each head has a prime number of rows above 100
        "engram_head_dim": 32,
        "dspark_target_layer_ids": [3, 4],
        "dspark_n_routed_experts": 3,
        "dspark_noise_token_id": 7,
    } | overrides
    return with_tokenizer(with_text(config, small), small["vocab_size"])

"""What building and loading a planned model use of vLLM, beside the targets of their hooks."""

from vllm_ds4_overlay.plugin.hooks import Point

NVIDIA_MODEL = "vllm.models.deepseek_v4.nvidia.model"

MODEL_POINTS = (
    Point(f"{NVIDIA_MODEL}:DeepseekV4DecoderLayer"),
    Point(f"{NVIDIA_MODEL}:_use_sequence_parallel", ("vllm_config",)),
    Point("vllm.distributed:get_ep_group"),
    Point("vllm.distributed:get_tensor_model_parallel_world_size"),
    Point(
        "vllm.model_executor.layers.fused_moe:RoutedExperts._get_quant_method",
        ("prefix", "quant_config", "moe_config"),
    ),
    Point("vllm.model_executor.model_loader.reload.types:WeightReloadValidator"),
    Point("vllm.model_executor.models.utils:PPMissingLayer"),
    Point("vllm.model_executor.models.utils:maybe_prefix"),
    Point("vllm.model_executor.models.utils:spec_decode_needs_target_embed", ("vllm_config",)),
    Point("vllm.model_executor.models.utils:extract_layer_index"),
    Point("vllm.model_executor.utils:copy_weight_", ("dst", "src")),
)

"""Calls vLLM's FlashInfer expert wrappers, and stops at the GPU kernel to read what it is told."""

import inspect
import pkgutil

import torch

TOP_K = 2
_BLOCK_FP8 = {"quant_dtype": torch.float8_e4m3fn, "block_shape": [128, 128]}
_TENSOR_FP8 = {"quant_dtype": torch.float8_e4m3fn}
_MXFP4 = {"quant_dtype": "mxfp8", "weight_dtype": "mxfp4"}
_NVFP4 = {"quant_dtype": "nvfp4"}
# The wrapper under fused_moe/experts, and its quantization.
WRAPPERS = {
    "trtllm mxfp4": ("trtllm_mxfp4_moe:TrtLlmMxfp4Mxfp8ExpertsModular", _MXFP4),
    "trtllm mxfp4 monolithic": ("trtllm_mxfp4_moe:TrtLlmMxfp4ExpertsMonolithic", _MXFP4),
    "trtllm fp8": ("trtllm_fp8_moe:TrtLlmFp8ExpertsModular", _BLOCK_FP8),
    "trtllm fp8 monolithic": ("trtllm_fp8_moe:TrtLlmFp8ExpertsMonolithic", _BLOCK_FP8),
    "trtllm fp8 per tensor": ("trtllm_fp8_moe:TrtLlmFp8ExpertsMonolithic", _TENSOR_FP8),
    "trtllm nvfp4": ("trtllm_nvfp4_moe:TrtLlmNvFp4ExpertsModular", _NVFP4),
    "trtllm nvfp4 monolithic": ("trtllm_nvfp4_moe:TrtLlmNvFp4ExpertsMonolithic", _NVFP4),
    "trtllm bf16": ("trtllm_bf16_moe:TrtLlmBf16ExpertsModular", {}),
    "trtllm bf16 monolithic": ("trtllm_bf16_moe:TrtLlmBf16ExpertsMonolithic", {}),
    "trtllm mxint4": ("trtllm_mxint4_moe:TrtLlmMxint4ExpertsMonolithic", {"weight_dtype": "int4"}),
    "cutedsl nvfp4": ("flashinfer_cutedsl_moe:FlashInferCuteDSLExperts", _NVFP4),
    "cutlass mxfp4": ("flashinfer_cutlass_moe:FlashInferExperts", _MXFP4),
    "cutlass fp8": ("flashinfer_cutlass_moe:FlashInferExperts", _BLOCK_FP8),
    "cutlass nvfp4": ("flashinfer_cutlass_moe:FlashInferExperts", _NVFP4),
    "cutlass bf16": ("flashinfer_cutlass_moe:FlashInferExperts", {}),
}
_EXPERTS = "vllm.model_executor.layers.fused_moe.experts"


class _Launched(Exception):
    pass


def _kernel(**arguments):
    raise _Launched(arguments)


def misplaced_ranks(splits):
    """For each wrapper and (experts, ranks): where the kernel and the loader disagree on a slot."""
    import flashinfer
    from vllm.model_executor.layers.fused_moe.expert_map_manager import determine_expert_map

    torch.accelerator.current_device_index = lambda: "cpu"
    for module in (flashinfer, flashinfer.fused_moe):
        for name in dir(module):
            if name.startswith("trtllm_") and name.endswith("_moe"):
                setattr(module, name, _kernel)
    cutlass, cutedsl = (f"{_EXPERTS}.flashinfer_{name}_moe" for name in ("cutlass", "cutedsl"))
    pkgutil.resolve_name(cutlass).flashinfer_cutlass_fused_moe = _kernel
    pkgutil.resolve_name(cutedsl).flashinfer_cute_dsl_fused_moe_nvfp4 = _kernel

    def misplaced(name, experts, ranks, rank):
        local, loaded, _ = determine_expert_map(ranks, rank, experts)
        told = _launch(name, _config(experts, local, ranks, rank), loaded)
        return not torch.equal(_slots(told, experts, local), loaded)

    return {
        name: {s: [rank for rank in range(s[1]) if misplaced(name, *s, rank)] for s in splits}
        for name in WRAPPERS
    }


def _slots(told, experts, local):
    """The local weights that the kernel would run for each global expert, or -1."""
    ids = told.get("token_selected_experts", torch.arange(experts)).flatten().int()
    slots = ids - (told["ep_rank"] * local if "ep_rank" in told else told["local_expert_offset"])
    return slots.where((slots >= 0) & (slots < local), -1)


def _config(experts, local, ranks, rank):
    from vllm.model_executor.layers.fused_moe import config
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation

    parallel = config.FusedMoEParallelConfig.make_no_parallel()
    parallel.use_ep, parallel.ep_size, parallel.ep_rank = True, ranks, rank
    return config.FusedMoEConfig(
        num_experts=experts,
        num_logical_experts=experts,
        num_local_experts=local,
        experts_per_token=TOP_K,
        hidden_dim=128,
        intermediate_size=128,
        activation=MoEActivation.SILU,
        device="cpu",
        routing_method=config.RoutingMethodType.DeepSeekV3,
        moe_parallel_config=parallel,
        in_dtype=torch.bfloat16,
    )


def _launch(name, moe, expert_map):
    """One batch that routes to every expert once. Only the tensors' shapes and types matter."""
    from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig

    target, quantization = WRAPPERS[name]
    tokens, local = moe.num_experts // TOP_K, moe.num_local_experts
    scale = torch.empty(local, 4, 4, dtype=torch.bfloat16)
    scalars = ("a1_scale", "a2_scale", "g1_alphas", "g2_alphas", "a1_gscale", "a2_gscale")
    scales = dict.fromkeys(scalars, torch.ones(1)) | {"w1_scale": scale, "w2_scale": scale}
    quant = FusedMoEQuantConfig.make(**quantization, **scales)
    wrapper = pkgutil.resolve_name(f"{_EXPERTS}.{target}")(moe, quant)
    wrapper._g1_scale_c = wrapper._g1_alphas = wrapper._g2_alphas = None  # set after loading
    is_fp8 = quant.quant_dtype == torch.float8_e4m3fn
    hidden = torch.empty(tokens, 128, dtype=quant.quant_dtype if is_fp8 else torch.bfloat16)
    weights = torch.empty(local, 128, 128, dtype=torch.uint8 if quantization else torch.bfloat16)
    given = {
        "output": hidden,
        "hidden_states": hidden,
        "w1": weights,
        "w2": weights,
        "router_logits": torch.empty(tokens, moe.num_experts),
        "topk_ids": torch.arange(moe.num_experts).view(tokens, TOP_K),
        "topk_weights": torch.ones(tokens, TOP_K),
        "activation": moe.activation,
        "global_num_experts": moe.num_experts,
        "expert_map": expert_map,
        "a1q_scale": torch.ones(tokens, 1),
    }
    try:
        wrapper.apply(**{p: given.get(p) for p in inspect.signature(wrapper.apply).parameters})
    except _Launched as launched:
        return launched.args[0]
    raise AssertionError(f"{name} launched no kernel")

"""Everything that the simulator replaces in a worker process."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._device import _device_constructors

from vllm_ds4_overlay.lab.sim import ampere, interpreter
from vllm_ds4_overlay.lab.sim.kernels import collectives, engram, experts, indexer, linear
from vllm_ds4_overlay.lab.sim.rebind import rebind
from vllm_ds4_overlay.reference import attention, hyper_connections, kv_cache

_V4_OPS = "vllm.models.deepseek_v4.common.ops"
_V41_OPS = "vllm.models.deepseek_v41.common.ops"
_MHC = "vllm.model_executor.kernels.mhc.tilelang"
_FLASHMLA = "vllm.v1.attention.ops.flashmla"
_FLASHINFER = "vllm.utils.flashinfer"

_COMPILED = {
    "vllm._custom_ops:topk_hash_softplus_sqrt": experts.route,
    "vllm.utils.deep_gemm:fp8_einsum": linear.grouped_einsum,
    f"{_FLASHMLA}:flash_mla_sparse_fwd": attention.flashmla_prefill,
    f"{_FLASHMLA}:flash_mla_with_kvcache": attention.flashmla_decode,
    f"{_FLASHMLA}:get_mla_metadata": lambda: (object(), None),
    f"{_FLASHINFER}:flashinfer_trtllm_batch_decode_sparse_mla_dsv4": attention.flashinfer,
    f"{_FLASHINFER}:has_flashinfer_sparse_mla_sm120_config": attention.flashinfer_takes,
    f"{_MHC}:mhc_pre_tilelang": hyper_connections.pre,
    f"{_MHC}:mhc_pre_broadcast_tilelang": hyper_connections.broadcast_pre,
    f"{_MHC}:mhc_post_tilelang": hyper_connections.post,
    f"{_MHC}:mhc_fused_post_pre_tilelang": hyper_connections.post_pre,
    f"{_MHC}:mhc_fused_post_pre_tilelang_reuse_residual": hyper_connections.post_pre,
    f"{_MHC}:hc_head_fused_kernel_tilelang": hyper_connections.head,
    f"{_MHC}:mhc_pre_delayed_tilelang": hyper_connections.delayed_pre,
    f"{_MHC}:mhc_fused_post_pre_delayed_tilelang": hyper_connections.delayed_post_pre,
    "vllm.model_executor.kernels.linear:init_mxfp8_linear_kernel": linear.mxfp8_kernel,
    "vllm.utils.import_utils:has_cutedsl": lambda: False,
    "vllm.utils.platform_utils:is_uva_available": lambda: True,
}
# Triton kernels that the interpreter runs too slowly. All the others are vLLM's own.
_SLOW = {
    f"{_V4_OPS}.cache_utils:dequantize_and_gather_k_cache": kv_cache.gather_keys,
    f"{_V4_OPS}.cache_utils:compute_global_topk_indices_and_lens": indexer.to_slots,
    f"{_V41_OPS}.cache_utils:dequantize_and_gather_k_cache": kv_cache.gather_keys,
    f"{_V41_OPS}.cache_utils:compute_global_topk_indices_and_lens": indexer.to_slots,
    "vllm.model_executor.kernels.mhc.triton:hc_collapse_triton": hyper_connections.collapse,
    f"{_V4_OPS}.save_partial_states:_SAVE_PARTIAL_STATES_KERNEL": kv_cache.save_states,
    "vllm.models.common.ops.fused_qk_rmsnorm:fused_q_kv_rmsnorm": attention.normalize_inputs,
    f"{_V4_OPS}.fused_indexer_q:fused_indexer_q_rope_quant": indexer.quantize_query,
    f"{_V4_OPS}.fused_inv_rope_fp8_quant:fused_inv_rope_fp8_quant": attention.unrotate_groups,
}


@functools.cache
def install() -> list[torch.library.Library]:
    """The cache also keeps the libraries, whose operators would go with them."""
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
    from vllm.models.deepseek_v4.nvidia.flashinfer_sparse import DeepseekV4FlashInferSM120Attention
    from vllm.models.deepseek_v41.nvidia import flashinfer_sparse as v41
    from vllm.platforms import current_platform
    from vllm.v1.worker.utils import KVBlockZeroer

    current_platform.pre_register_and_update()  # a spawned worker makes the draft's config
    interpreter.install()
    rebind(_COMPILED | _SLOW)
    ampere.install()
    linear.install()
    experts.install()
    engram.install()
    CpuCommunicator.all_gatherv = collectives.all_gatherv
    CpuCommunicator.reduce_scatterv = collectives.reduce_scatterv
    KVBlockZeroer.zero_block_ids = kv_cache.zero_blocks
    SparseAttnIndexer.forward_native = indexer.select_keys  # type: ignore[method-assign, assignment]
    for layer in (DeepseekV4FlashInferSM120Attention, v41.DeepseekV4FlashInferSM120Attention):
        layer._get_workspace = staticmethod(lambda device: None)
        layer._reserve_empty_forward_workspace = lambda self: None
    torch.cuda.is_current_stream_capturing = lambda: False
    _device_constructors()  # `with torch.device(...)` must list the originals, and lists them once
    for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
        setattr(owner, name, _dirty(getattr(owner, name)))
    return _operators()


def _operators() -> list[torch.library.Library]:
    vllm_ops, aten = torch.library.Library("_C", "FRAGMENT"), torch.library.Library("aten", "IMPL")
    insert = vllm_ops.define(
        "fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert(Tensor q, Tensor kv, Tensor(a!) cache, "
        "Tensor slots, Tensor positions, Tensor table, int heads, float eps, int block, "
        "bool normalize=True, bool mxfp8=False, bool rotate=True, bool interleaved=False) -> Tensor"
    )
    keys_only = vllm_ops.define(
        "fused_deepseek_v4_kv_rope_insert(Tensor kv, Tensor(a!) cache, Tensor slots, "
        "Tensor positions, Tensor table, int block, Tensor? scale, bool mxfp8) -> ()"
    )
    vllm_ops.impl(keys_only, kv_cache.rope_insert, "CPU")
    vllm_ops.impl(insert, kv_cache.norm_rope_insert, "CPU")
    aten.impl("mm.dtype", linear.widening_matmul, "CPU")
    return [vllm_ops, aten]


def _dirty(allocate: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Fresh CPU pages are zeros, which would hide unwritten padding. 0xFF is NaN in any float."""

    @functools.wraps(allocate)
    def allocate_dirty(*args: Any, **kwargs: Any) -> torch.Tensor:
        kwargs.pop("pin_memory", None)  # which needs a GPU
        tensor = allocate(*args, **kwargs)
        if tensor.device.type == "cpu":
            ctypes.memset(tensor.data_ptr(), 0xFF, tensor.nbytes)
        return tensor

    return allocate_dirty

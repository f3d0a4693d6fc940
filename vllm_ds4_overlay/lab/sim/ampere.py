"""What the simulator replaces for the Ampere path."""

from functools import partial
from typing import NoReturn

from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.lab.sim.chips import current_chip
from vllm_ds4_overlay.lab.sim.rebind import rebind
from vllm_ds4_overlay.reference import ampere
from vllm_ds4_overlay.reference.rules import KernelRuleError

_NEEDS_HOPPER = (
    "vllm.utils.deep_gemm:fp8_einsum",
    "vllm.v1.attention.ops.flashmla:flash_mla_sparse_fwd",
    "vllm.v1.attention.ops.flashmla:flash_mla_with_kvcache",
    "vllm.v1.attention.ops.flashmla:get_mla_metadata",
    "vllm.utils.flashinfer:flashinfer_trtllm_batch_decode_sparse_mla_dsv4",
    "vllm.models.deepseek_v4.common.ops.fused_indexer_q:fused_indexer_q_rope_quant",
    "vllm.models.deepseek_v4.common.ops.fused_compress_quant_cache:compress_norm_rope_store_triton",
)


def _refuse(kernel: str, *_args: object, **_kwargs: object) -> NoReturn:
    raise KernelRuleError(f"{kernel} does not run on SM {current_chip().capability}")


def install() -> None:
    """The port's modules take seconds to import, so other launches do without them."""
    is_ampere = current_chip().capability[0] == 8
    if is_ampere or Variable.AMPERE.switch():
        rebind(ampere.STAND_INS)
    if is_ampere:
        rebind({kernel: partial(_refuse, kernel) for kernel in _NEEDS_HOPPER})

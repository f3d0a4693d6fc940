"""What DeepSeek V4.1 has been verified with under the shard plan. All else is refused by name.

At a size that divides, vLLM needs no plan, and a launch that is refused here goes on without it.
"""

from vllm_ds4_overlay.base.errors import NoPlanError
from vllm_ds4_overlay.hardware.backends import (
    AUTO_BACKEND,
    DEEP_GEMM,
    FLASHINFER_ATTENTION,
    HUMMING,
    MARLIN,
    MoeBackend,
    deep_gemm_off,
    find_backend,
)
from vllm_ds4_overlay.hardware.cards import Capability
from vllm_ds4_overlay.policy.request import LaunchRequest
from vllm_ds4_overlay.sharding.plan import Parallelism

BLOCK_SIZE = 64  # the only one that its attention takes on these chips
_AMPERE, HOPPER = (8, 0), (9, 0)
_MARLIN_ALIGNMENT = 64  # V4.1's own, on those two
_MOST_RANKS = 8
_DIVIDING = (2, 4, 8)
_MOE_BACKENDS = {HOPPER: (HUMMING,), (12, 0): (DEEP_GEMM,)}
_DEFAULT_ON_SM120 = (FLASHINFER_ATTENTION, "FLASHINFER_MLA_SPARSE_DSV41")


def runs_on(chip: Capability) -> bool:
    return chip == _AMPERE or chip >= HOPPER


def stock_alignment(backend: MoeBackend, chip: Capability) -> int:
    is_narrow = backend == find_backend(MARLIN) and chip in (_AMPERE, HOPPER)
    return _MARLIN_ALIGNMENT if is_narrow else backend.alignment


def check_verified(request: LaunchRequest) -> None:
    parallel, chip = request.parallel, request.chip
    known = _MOE_BACKENDS.get(chip) if chip else sum(_MOE_BACKENDS.values(), ())
    if chip and not known:
        _refuse(parallel, f"sm_{chip[0]}{chip[1]}, only with sm_90 and sm_120", instead=None)
    if parallel.tp > _MOST_RANKS:
        _refuse(parallel, f"more than {_MOST_RANKS} ranks", instead=None)
    others = {
        "pipeline parallelism": request.pipeline_parallel_size > 1,
        "data or prefill context parallelism": parallel.replicas > 1,
        "expert parallelism": parallel.expert_parallel,
        "--enable-batch-sharded-sampling": request.batch_sharded_sampling,
    }
    if found := next((name for name, is_asked in others.items() if is_asked), None):
        _refuse(parallel, found)
    for backend in request.moe_backends:
        if backend != AUTO_BACKEND and find_backend(backend) not in map(find_backend, known or ()):
            _refuse(parallel, f"the MoE backend {backend}")
    attention = () if chip == HOPPER else _DEFAULT_ON_SM120
    asked = {
        "--dtype": (request.dtype, ("auto", "bfloat16")),
        "--block-size": (request.block_size, (None, BLOCK_SIZE)),
        "--kv-cache-dtype": (request.kv_cache_dtype, ("auto", "fp8", "fp8_ds_mla")),
        "--attention-backend": (request.attention_backend, (None, *attention)),
        "--linear-backend": (request.linear_backend, ("auto",)),
        "--decode-context-parallel-size": (request.decode_context_parallel_size, (1,)),
    }
    for flag, (value, verified) in asked.items():
        if value not in verified:
            _refuse(parallel, f"{flag} {value}")
    if chip and chip != HOPPER:  # vLLM would take other kernels for the experts, in silence
        for name, value in deep_gemm_off(request.env, [chip]).items():
            _refuse(parallel, f"{name}={value}")


def _refuse(parallel: Parallelism, what: str, instead: str | None = "Drop that") -> None:
    fix = f"{instead}, or use" if instead else "Use"
    if parallel.tp in _DIVIDING:
        raise NoPlanError(
            f"DeepSeek V4.1's shard plan is not verified with {what}. Set DS4_LAYOUT=padded to "
            "keep vLLM's own model."
        )
    raise NoPlanError(
        f"DeepSeek V4.1 at TP {parallel.tp} needs the shard plan, which is not verified with "
        f"{what}. {fix} TP 2, 4 or 8, which vLLM serves by itself."
    )

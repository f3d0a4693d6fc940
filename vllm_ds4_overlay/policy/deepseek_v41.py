"""What DeepSeek V4.1 has been verified with under the shard plan. All else is refused by name.

At a size that divides, vLLM needs no plan, and a launch that is refused here goes on without it.
"""

from typing import TYPE_CHECKING

from vllm_ds4_overlay.base.errors import NoPlanError
from vllm_ds4_overlay.base.values import is_on_for_vllm
from vllm_ds4_overlay.hardware.backends import AUTO_BACKEND, find_backend
from vllm_ds4_overlay.hardware.cards import Capability
from vllm_ds4_overlay.sharding.plan import Parallelism

if TYPE_CHECKING:
    from vllm_ds4_overlay.policy.request import LaunchRequest

BLOCK_SIZE = 64  # the only one that its attention takes on these chips
HOPPER = (9, 0)
_MOST_RANKS = 8
_DIVIDING = (2, 4, 8)
_MOE_BACKENDS = {HOPPER: ("humming",), (12, 0): ("deep_gemm",)}
_DEEP_GEMM_SWITCHES = ("VLLM_USE_DEEP_GEMM", "VLLM_USE_DEEP_GEMM_E8M0")
_DEFAULT_ON_SM120 = ("FLASHINFER_MLA_SPARSE_DSV4", "FLASHINFER_MLA_SPARSE_DSV41")


def check_hardware(
    parallel: Parallelism, stages: int, chip: Capability | None, backend: str
) -> None:
    known = _MOE_BACKENDS.get(chip) if chip else sum(_MOE_BACKENDS.values(), ())
    if chip and not known:
        _refuse(parallel, f"sm_{chip[0]}{chip[1]}, only with sm_90 and sm_120", instead=None)
    if parallel.tp > _MOST_RANKS:
        _refuse(parallel, f"more than {_MOST_RANKS} ranks", instead=None)
    others = {
        "pipeline parallelism": stages > 1,
        "data or prefill context parallelism": parallel.replicas > 1,
        "expert parallelism": parallel.expert_parallel,
        f"the MoE backend {backend}": backend != AUTO_BACKEND
        and find_backend(backend) not in map(find_backend, known or ()),
    }
    if found := next((name for name, is_asked in others.items() if is_asked), None):
        _refuse(parallel, found)


def check_options(request: "LaunchRequest") -> None:
    chip = request.chip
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
            _refuse(request.parallel, f"{flag} {value}")
    if request.batch_sharded_sampling:
        _refuse(request.parallel, "--enable-batch-sharded-sampling")
    if chip and chip != HOPPER:  # vLLM would take other kernels for the experts, in silence
        for name in _DEEP_GEMM_SWITCHES:
            if not is_on_for_vllm(value := request.env.get(name, "1")):
                _refuse(request.parallel, f"{name}={value}")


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

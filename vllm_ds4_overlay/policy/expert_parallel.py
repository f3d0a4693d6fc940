"""Which backends and exchanges are right when ranks hold whole experts, maybe unevenly."""

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.hardware.backends import find_backend
from vllm_ds4_overlay.policy.patching.status import is_applied
from vllm_ds4_overlay.sharding.plan import Parallelism

_OFFSET_PATCH = "uneven-expert-offset"
# Every other exchange sends a token to the rank that would own its expert in an even split.
_GATHERING = ("allgather_reducescatter", "naive")


def check_takes_whole_experts(moe_backend: str) -> None:
    if find_backend(moe_backend).expert_parallel is False:
        raise BadInputError(
            f"the MoE backend {moe_backend} has no expert parallelism. Drop "
            "--enable-expert-parallel, or use vLLM's default backend (in a profile, BACKEND=)."
        )


def check_expert_offsets(moe_backend: str, experts: int, ranks: int) -> None:
    backend = find_backend(moe_backend)
    if experts % ranks and backend.flashinfer and not is_applied(_OFFSET_PATCH):
        raise BadInputError(
            f"{_uneven(experts, ranks)}, and {backend.name} would then run the wrong experts. Drop "
            f"that flag, use --moe-backend marlin or deep_gemm, or apply the patch {_OFFSET_PATCH}."
        )


def check_exchange(exchange: str, experts: int, parallel: Parallelism) -> None:
    """Refuses an all-to-all that misroutes uneven experts. Only replicas exchange tokens."""
    ranks = parallel.ranks
    if experts % ranks and parallel.replicas > 1 and exchange not in _GATHERING:
        raise BadInputError(
            f"{_uneven(experts, ranks)}, and the exchange {exchange} would then send tokens to the "
            f"wrong ranks. Use --all2all-backend {_GATHERING[0]}."
        )


def _uneven(experts: int, ranks: int) -> str:
    return f"--enable-expert-parallel splits {experts} experts unevenly over {ranks} ranks"

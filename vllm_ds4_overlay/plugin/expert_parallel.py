"""Which ways of running an uneven number of experts on each rank are right."""

from typing import Any

from vllm_ds4_overlay.errors import BadInputError
from vllm_ds4_overlay.patching.status import is_applied
from vllm_ds4_overlay.plan.layout import find_backend

_OFFSET_PATCH = "uneven-expert-offset"
# Every other exchange sends a token to the rank that would own its expert in an even split.
_GATHERING = ("allgather_reducescatter", "naive")


def check_split(backend_name: str, experts: int, ranks: int, parallel_config: Any) -> None:
    if experts % ranks == 0:
        return
    split = f"--enable-expert-parallel splits {experts} experts unevenly over {ranks} ranks"
    if (backend := find_backend(backend_name)).flashinfer and not is_applied(_OFFSET_PATCH):
        raise BadInputError(
            f"{split}, and {backend.name} would then run the wrong experts. Drop that flag, use "
            f"--moe-backend marlin, deep_gemm or humming, or apply the patch {_OFFSET_PATCH}."
        )
    exchanges = ranks > parallel_config.tensor_parallel_size
    if exchanges and parallel_config.all2all_backend not in _GATHERING:
        raise BadInputError(
            f"{split}, and --all2all-backend {parallel_config.all2all_backend} would then send "
            f"tokens to the wrong ranks. Use {_GATHERING[0]}, or add --enable-eplb."
        )

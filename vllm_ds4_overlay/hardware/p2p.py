"""The one rule for whether GPUs may read and write each other's memory. It needs no torch."""

from collections.abc import Mapping, Sequence

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.variables import Variable

P2P_CURE = "set P2P=0 in the profile, or NCCL_P2P_DISABLE=1"
_ALL2ALL_OVER_NCCL = ("allgather_reducescatter", "alltoall_batched")
NCCL_WITHOUT_P2P = {"NCCL_P2P_DISABLE": "1", "NCCL_NVLS_ENABLE": "0"}


def p2p_objection(env: Mapping[str, str], gpu_names: Sequence[str]) -> str:
    """Why peer-to-peer must not be used or even probed, or an empty string if it may.

    `gpu_names` has one name for each distinct GPU. A bad `DS4_ALLREDUCE_P2P` is a `BadInputError`.
    """
    chosen = Variable.ALLREDUCE_P2P.switch(env)
    if chosen is False:
        return f"{Variable.ALLREDUCE_P2P} is 0"
    if chosen is None and len(gpu_names) > 1 and any("GeForce" in name for name in gpu_names):
        # P2P over patched GeForce drivers has returned wrong data and has reset machines.
        return f"P2P on GeForce needs {Variable.ALLREDUCE_P2P}=1"
    if env.get("NCCL_P2P_LEVEL", "").strip().upper() in ("0", "LOC"):
        return "NCCL_P2P_LEVEL forbids P2P"
    if env.get("NCCL_P2P_DISABLE", "").strip() not in ("", "0"):
        return "NCCL_P2P_DISABLE is set"
    return ""


def check_all2all_without_p2p(backend: str, objection: str) -> None:
    if backend not in _ALL2ALL_OVER_NCCL:
        raise BadInputError(
            f"the {backend} all-to-all needs peer-to-peer, which is off ({objection}). "
            f"Use --all2all-backend {_ALL2ALL_OVER_NCCL[0]} with a MoE backend that takes it."
        )

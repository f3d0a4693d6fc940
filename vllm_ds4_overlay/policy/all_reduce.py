"""The one rule for whether a launch wants this package's all-reduce. It needs no vLLM."""

from vllm_ds4_overlay.hardware.backends import is_ampere_or_ada
from vllm_ds4_overlay.hardware.cards import Capability


def wants_our_all_reduce(
    forced: bool | None, *, needs_plan: bool, p2p_is_off: bool, chip: Capability | None
) -> bool:
    """`forced` is what DS4_ALLREDUCE says, and None for `auto`.

    Without P2P vLLM has only NCCL left, so ours also serves the sizes that divide the model.
    Many Ampere and Ada cards have no P2P to turn off; where they do, the routes are timed anyway.
    """
    if forced is not None:
        return forced
    return needs_plan or p2p_is_off or (chip is not None and is_ampere_or_ada(chip))

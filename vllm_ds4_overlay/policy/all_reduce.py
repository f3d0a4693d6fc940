"""Whether a launch wants this package's all-reduce, and whether a decode step would use it."""

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.base.units import format_bytes
from vllm_ds4_overlay.hardware.backends import is_ampere_or_ada
from vllm_ds4_overlay.hardware.cards import Capability
from vllm_ds4_overlay.transport.settings import AllReduceSettings

_ELEMENT_BYTES = 2  # hidden states are bfloat16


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


def missed_decoding(
    settings: AllReduceSettings, hidden: int, streams: int, draft: Draft | None, draft_tokens: int
) -> str | None:
    """Warns if sizes set by hand fit no decode step, which sums a hidden state for each token."""
    if not settings.sizes_by_hand:
        return None
    low, high, token = settings.min_size or 0, settings.max_bytes, hidden * _ELEMENT_BYTES

    def streams_taken(tokens: int) -> list[int]:
        return [n for n in range(1, streams + 1) if low <= n * tokens * token <= high]

    if streams_taken(draft_tokens + 1):
        return None
    # DSpark drafts its tokens in one pass. After a first pass like the target's, MTP takes one
    # pass of one token for each further draft token.
    passes = {Draft.DSPARK: draft_tokens, Draft.MTP: int(draft_tokens > 1), None: 0}[draft]
    taken = streams_taken(passes) if passes else []
    used = "No pass of the draft would use it either. " if draft else ""
    if taken:
        counts = f"{taken[0]}" if len(taken) == 1 else f"{taken[0]} to {taken[-1]}"
        which = "DSpark's pass" if draft is Draft.DSPARK else "MTP's passes after its first"
        used = f"Only {which} would use it, in a batch of or padded to {counts} streams. "
    sizes = format_bytes(low) if low == high else f"{format_bytes(low)} to {format_bytes(high)}"
    return (
        f"the all-reduce takes only {sizes}, but the model's decode steps send "
        f"{format_bytes((draft_tokens + 1) * token)} for each of 1 to {streams} streams, so "
        f"they all go to NCCL. {used}Unset its minimum and maximum size"
    )

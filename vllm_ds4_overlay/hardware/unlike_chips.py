"""The one rule for which GPUs of a host may serve together.

vLLM and CuTe DSL choose every rank's kernels by the first visible GPU. Ampere and Ada run an older
chip's kernels, but from Hopper on, kernels are built for one chip alone.
"""

from collections import defaultdict
from collections.abc import Mapping

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.hardware.backends import is_ampere_or_ada
from vllm_ds4_overlay.hardware.cards import Capability, dotted

NamedChip = tuple[str, Capability]  # a card's name, and its chip


def check_alike(gpus: Mapping[str, NamedChip]) -> None:
    """Refuses GPUs that cannot run the first one's kernels. The keys are nvidia-smi's numbers."""
    chips = [chip for _, chip in gpus.values()]
    if len(set(chips)) < 2:
        return
    if not all(map(is_ampere_or_ada, chips)):
        fix = "List only GPUs of one chip"
    elif chips[0] != min(chips):
        fix = f"Put the oldest, GPU {list(gpus)[chips.index(min(chips))]}, first"
    else:
        return
    numbers = defaultdict(list)
    for number, kind in gpus.items():
        numbers[kind].append(number)
    kinds = " and ".join(
        f"GPU {','.join(alike)} ({name}, compute {dotted(chip)})"
        for (name, chip), alike in numbers.items()
    )
    raise BadInputError(
        f"{kinds} are unlike chips, and vLLM gives every GPU the first one's kernels. "
        f"{fix} in CUDA_VISIBLE_DEVICES, or in a profile's GPUS."
    )

"""The cards that `--gpu` names."""

from dataclasses import dataclass
from enum import Enum, auto

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.units import GIB, KIB, MIB

Capability = tuple[int, int]

CONTEXT_BYTES = 550 * MIB  # what CUDA takes of a card for itself; an assumption for every card

# For each chip: the shared memory that one block may ask for, and the threads resident on an SM.
_LIMITS = {
    (8, 0): (163 * KIB, 2048),
    (8, 6): (99 * KIB, 1536),
    (8, 9): (99 * KIB, 1536),
    (9, 0): (227 * KIB, 2048),
    (10, 0): (227 * KIB, 2048),
    (12, 0): (99 * KIB, 1536),
    (12, 1): (99 * KIB, 1536),
}
# What nvidia-smi counts in a card's size, and CUDA does not; 450 to 770 MiB by card.
DRIVER_BYTES = 600 * MIB
USUAL_CHIP = (12, 0)  # where only a card's size is known: RTX PRO 6000 and RTX 5090


class PeerLink(Enum):
    """How one card reaches the memory of another in the same host."""

    NONE = auto()
    PCIE = auto()
    NVLINK = auto()


@dataclass(frozen=True)
class Card:
    key: str
    name: str  # as the driver gives it
    capability: Capability
    sms: int
    memory_mib: int  # as CUDA reports it, which is a little under nvidia-smi's figure
    link: PeerLink = PeerLink.NONE
    integrated: bool = False  # its memory is the host's

    @property
    def memory_bytes(self) -> int:
        return self.memory_mib * MIB

    @property
    def shared_memory_bytes(self) -> int:
        return _LIMITS[self.capability][0]

    @property
    def threads_per_sm(self) -> int:
        return _LIMITS[self.capability][1]


CARDS = {
    card.key: card
    for card in (
        Card("rtxpro6000", "NVIDIA RTX PRO 6000 Blackwell", (12, 0), 188, 97250, PeerLink.PCIE),
        Card("rtx5090", "NVIDIA GeForce RTX 5090", (12, 0), 170, 32109),
        Card("spark", "NVIDIA GB10", (12, 1), 48, 122570, integrated=True),
        Card("b200", "NVIDIA B200", (10, 0), 148, 182632, PeerLink.NVLINK),
        Card("h200", "NVIDIA H200", (9, 0), 132, 143166, PeerLink.NVLINK),
        Card("h100", "NVIDIA H100 80GB HBM3", (9, 0), 132, 81079, PeerLink.NVLINK),
        Card("rtx4090", "NVIDIA GeForce RTX 4090", (8, 9), 128, 24080),
        Card("a6000", "NVIDIA RTX A6000", (8, 6), 84, 48539, PeerLink.PCIE),
        Card("rtx3090", "NVIDIA GeForce RTX 3090", (8, 6), 82, 24124),
        Card("a100", "NVIDIA A100-SXM4-80GB", (8, 0), 108, 81153, PeerLink.NVLINK),
    )
}


def find_card(name: str) -> Card:
    """In any case, with or without `RTX`, spaces and dashes: `PRO 6000` is `rtxpro6000`."""
    key = "".join(filter(str.isalnum, name.lower())).removeprefix("rtx")
    if card := CARDS.get(key) or CARDS.get(f"rtx{key}"):
        return card
    raise BadInputError(f"{name[:60]!r} is not a known card; use one of {', '.join(CARDS)}")


def dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"


def default_batch(capability: Capability, memory_bytes: int) -> tuple[int, int]:
    """The most tokens and the most sequences in a batch, where a launch leaves them to vLLM."""
    if memory_bytes >= 160 * GIB:
        return 16384, 1024
    is_large = memory_bytes >= 70 * GIB and capability not in ((8, 0), (12, 1))
    return (8192, 1024) if is_large else (2048, 256)

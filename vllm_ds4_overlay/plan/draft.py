"""What each draft stage is: its layer in the config, its compression and its RoPE."""

from collections.abc import Sequence
from dataclasses import dataclass

from vllm_ds4_overlay.errors import BadInputError
from vllm_ds4_overlay.plan.geometry import Draft, Geometry

_NAMES = {Draft.MTP: "MTP", Draft.DSPARK: "DSpark"}


@dataclass(frozen=True)
class DraftStage:
    """Stored as `mtp.<stage>`, configured as `layer`. Uncompressed, so its RoPE is plain FP32."""

    stage: int
    layer: int
    ratio: int = 1  # the operational form of the config's 0


def draft_stages(geometry: Geometry) -> tuple[DraftStage, ...]:
    return tuple(DraftStage(n, geometry.layers + n) for n in range(geometry.draft_stages))


def check_draft_servable(geometry: Geometry) -> None:
    check_draft_ratios(geometry.layers, geometry.draft_ratios[: geometry.draft_stages])


def check_draft_ratios(layers: int, ratios: Sequence[int]) -> None:
    """`ratios` are the draft's entries of `compress_ratios`, which follow the target's `layers`."""
    for stage, ratio in enumerate(ratios):
        if ratio != 0:
            raise BadInputError(
                f"compress_ratios[{layers + stage}] is {ratio} for draft stage mtp.{stage}, "
                "but vLLM builds every draft stage uncompressed. Serve without the draft."
            )


def check_draft_kind(wanted: Draft, stored: Draft | None) -> None:
    if wanted is stored:
        return
    has = f'a {_NAMES[stored]} draft: use "method": "{stored}"' if stored else "no draft: drop it"
    raise BadInputError(
        f"--speculative-config asks for {_NAMES[wanted]}, but this checkpoint holds {has}."
    )

"""`vllm-ds4 demo`."""

from typing import Annotated, Literal

import typer

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.cli.running import progress_printer, unwind_on_signals
from vllm_ds4_overlay.cli.tiny import ArchitectureOption
from vllm_ds4_overlay.models import DEFAULT_ARCHITECTURE, named_architecture

_DEFAULT_CHIP = "sm120"


def demo(
    tp: Annotated[int, typer.Option(min=1, max=16, help="The number of ranks.")] = 3,
    draft: Annotated[Draft | None, typer.Option(help="Also decode with this draft.")] = None,
    chip: Annotated[
        Literal["sm86", "sm90", "sm120"] | None,
        typer.Option(help="The chip to simulate.", show_default=_DEFAULT_CHIP),
    ] = None,
    real: Annotated[
        bool, typer.Option("--real", help="Use real kernels, with all ranks on one GPU.")
    ] = False,
    architecture: ArchitectureOption = DEFAULT_ARCHITECTURE.KEY,
) -> None:
    """Serve a tiny model, on simulated GPUs or on one real one, and check its answers."""
    if real and chip:
        raise BadInputError("--chip names a simulated chip, and --real uses your GPU; drop one")
    chosen = named_architecture(architecture)
    if real and chosen is not DEFAULT_ARCHITECTURE:
        raise BadInputError(f"--real has no small {chosen.NAME} for real kernels yet; drop --real")
    unwind_on_signals()
    from vllm_ds4_overlay.lab.demo.run import Demo

    if not Demo(chosen, tp, draft, progress_printer()).run(None if real else chip or _DEFAULT_CHIP):
        raise typer.Exit(1)

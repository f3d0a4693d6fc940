"""`vllm-ds4 demo`."""

from enum import StrEnum
from typing import Annotated

import typer

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.cli.running import progress_printer, unwind_on_signals
from vllm_ds4_overlay.cli.tiny import ArchitectureOption
from vllm_ds4_overlay.models import DEFAULT_ARCHITECTURE, named_architecture


class SimulatedChip(StrEnum):
    SM86 = "sm86"
    SM90 = "sm90"
    SM120 = "sm120"


def demo(
    tp: Annotated[int, typer.Option(min=1, max=16, help="The number of ranks.")] = 3,
    draft: Annotated[Draft | None, typer.Option(help="Also decode with this draft.")] = None,
    chip: Annotated[
        SimulatedChip | None,
        typer.Option(help="The chip to simulate.", show_default=SimulatedChip.SM120),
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
    from vllm_ds4_overlay.lab.demo.real import run_real
    from vllm_ds4_overlay.lab.demo.run import run

    progress, chip = progress_printer(), chip or SimulatedChip.SM120
    if not (run_real(tp, draft, progress) if real else run(tp, draft, chip, progress, chosen)):
        raise typer.Exit(1)


def register(app: typer.Typer) -> None:
    app.command()(demo)

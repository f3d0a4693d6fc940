"""`vllm-ds4 demo`."""

import signal
import sys
from enum import StrEnum
from typing import Annotated

import typer

from vllm_ds4_overlay.errors import BadInputError
from vllm_ds4_overlay.plan.geometry import Draft


class Chip(StrEnum):
    SM90 = "sm90"
    SM120 = "sm120"


def demo(
    tp: Annotated[int, typer.Option(min=1, max=16, help="The number of ranks.")] = 3,
    draft: Annotated[Draft | None, typer.Option(help="Also decode with this draft.")] = None,
    chip: Annotated[
        Chip | None, typer.Option(help="The chip to simulate.", show_default=Chip.SM120)
    ] = None,
    real: Annotated[
        bool, typer.Option("--real", help="Use real kernels, with all ranks on one GPU.")
    ] = False,
) -> None:
    """Serve a tiny model, on simulated GPUs or on one real one, and check its answers."""
    if real and chip:
        raise BadInputError("--chip names a simulated chip, and --real uses your GPU; drop one")
    for stop in (signal.SIGTERM, signal.SIGHUP):  # unwind, as Ctrl-C does
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    from vllm_ds4_overlay.demo.real import run_real
    from vllm_ds4_overlay.demo.run import run

    if not (run_real(tp, draft) if real else run(tp, draft, chip or Chip.SM120)):
        raise typer.Exit(1)


def register(app: typer.Typer) -> None:
    app.command()(demo)

"""`vllm-ds4 demo`."""

import signal
import sys
from enum import StrEnum
from typing import Annotated

import typer

from vllm_ds4_overlay.plan.geometry import Draft


class Chip(StrEnum):
    SM90 = "sm90"
    SM120 = "sm120"


def demo(
    tp: Annotated[int, typer.Option(min=1, max=16, help="The number of simulated GPUs.")] = 3,
    draft: Annotated[Draft | None, typer.Option(help="Also decode with this draft.")] = None,
    chip: Annotated[Chip, typer.Option(help="The chip to simulate.")] = Chip.SM120,
) -> None:
    """Serve a tiny model on simulated GPUs, and check its answers against transformers."""
    for stop in (signal.SIGTERM, signal.SIGHUP):  # unwind, as Ctrl-C does
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    from vllm_ds4_overlay.demo.run import run

    if not run(tp, draft, chip):
        raise typer.Exit(1)


def register(app: typer.Typer) -> None:
    app.command()(demo)

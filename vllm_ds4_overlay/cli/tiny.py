"""`vllm-ds4 tiny`."""

from pathlib import Path
from typing import Annotated

import typer

from vllm_ds4_overlay.base.drafts import Draft
from vllm_ds4_overlay.base.units import format_bytes
from vllm_ds4_overlay.models import ARCHITECTURES, DEFAULT_ARCHITECTURE, named_architecture

ArchitectureOption = Annotated[
    str, typer.Option(metavar="NAME", help=f"{' or '.join(one.KEY for one in ARCHITECTURES)}.")
]


def tiny(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    draft: Annotated[
        Draft | None,
        typer.Option(help="The draft to store with it.", show_default="mtp, or dspark for v4.1"),
    ] = None,
    architecture: ArchitectureOption = DEFAULT_ARCHITECTURE.KEY,
) -> None:
    """Write a small random checkpoint with a release's layout and awkward sizes."""
    from vllm_ds4_overlay.checkpoint.tiny import write_checkpoint

    write_checkpoint(folder, named_architecture(architecture).MINIATURE.tiny_config(draft))
    size = sum(file.stat().st_size for file in folder.iterdir())
    print(f"Wrote {format_bytes(size)} of random weights to {folder}")

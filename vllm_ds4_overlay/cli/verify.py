"""`vllm-ds4 verify`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from vllm_ds4_overlay.base.drafts import FIX_BY_OPTION
from vllm_ds4_overlay.base.errors import Ds4Error, NoPlanError
from vllm_ds4_overlay.base.units import format_bytes
from vllm_ds4_overlay.cli.plan import (
    MOST_RANKS,
    BackendOption,
    DraftChoice,
    DraftOption,
    JsonOption,
    LayoutOption,
)
from vllm_ds4_overlay.sharding.plan import Layout

if TYPE_CHECKING:
    from vllm_ds4_overlay.checkpoint.inspection import Inspection
    from vllm_ds4_overlay.sharding.plan import ShardPlan

_MORE_MEMORY = "raise the limit on memory (see `ulimit -v`)"


@contextmanager
def _within_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise Ds4Error(f"there is too little memory for this check; {_MORE_MEMORY}") from None


@_within_memory()
def verify(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A folder, or a hub id that is downloaded.")
    ],
    tp: Annotated[int, typer.Option(min=1, max=MOST_RANKS, help="Tensor-parallel size.")],
    layout: LayoutOption = Layout.AUTO,
    moe_backend: BackendOption = "auto",
    draft: DraftOption = DraftChoice.AUTO,
    deep: Annotated[
        bool,
        typer.Option(
            "--deep",
            help="Also cut every tensor for each rank and rejoin it, and search closely for zeros.",
        ),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Check a downloaded checkpoint against the shard plan."""
    from vllm_ds4_overlay.checkpoint.headers import read_json
    from vllm_ds4_overlay.checkpoint.inspection import inspect
    from vllm_ds4_overlay.checkpoint.source import CONFIG, find_folder
    from vllm_ds4_overlay.estimate.footprint import ShardingChoices, shard_plan
    from vllm_ds4_overlay.hardware.backends import read_backend
    from vllm_ds4_overlay.models import find_architecture, read_model
    from vllm_ds4_overlay.sharding.plan import Parallelism

    sharding = ShardingChoices(tp, layout=layout, backend=read_backend(moe_backend))
    folder = find_folder(model)
    config = read_json(folder / CONFIG)
    architecture, described = find_architecture(config), None
    try:
        described = read_model(config)
    except NoPlanError:  # vLLM may still serve another quantization, at a size that divides
        if architecture is None or architecture.needs_plan(config, Parallelism(tp)):
            raise
    found = inspect(folder, described, with_draft=draft is not DraftChoice.NONE, deep=deep)
    stored = found.model or described
    plan = stored and shard_plan(stored, sharding)
    planned = stored is not None and stored.needs_plan(stored.config, Parallelism(tp))
    found.problems = found.verdict(planned, draft.named, FIX_BY_OPTION)
    if stored is None or (found.unplanned and not planned):
        plan = None
        found.notes.append("the shard plan does not know this layout, but this size needs no plan")
    rejoined = _rejoin(found, plan) if deep and plan and not found.problems else None
    if as_json:
        names = ("files", "tensors", "stored_bytes", "draft", "problems", "notes")
        document = {"ok": not found.problems, "folder": str(folder), "tp": tp}
        document |= {"layout": plan and str(plan.experts), "rejoined_tensors": rejoined}
        print(json.dumps(document | {name: getattr(found, name) for name in names}, indent=2))
    else:
        print(
            f"{folder}: {found.tensors:,} tensors, {format_bytes(found.stored_bytes)}, "
            f"{found.files} file{'s' * (found.files != 1)}; draft: {found.draft or 'none'}"
        )
        for label, lines in (("note", found.notes), ("FAIL", found.problems)):
            for line in lines:  # names come from the files, and may hold terminal codes
                print(f"{label}  {line if line.isprintable() else ascii(line)}")
        if not found.problems and plan is None:
            print("OK    every file is whole; its tensors are left to vLLM")
        elif not found.problems and plan:
            print(f"OK    every tensor has its place at TP {tp}, with {plan.experts} experts")
        if rejoined and not found.problems:
            print(
                f"OK    {rejoined:,} split tensors rejoin bit for bit, and their padding is inert"
            )
    if found.problems:
        raise typer.Exit(1)


def _rejoin(found: "Inspection", plan: "ShardPlan") -> int:
    try:
        import torch
    except (ImportError, OSError) as error:  # its libraries take gigabytes of address space
        raise Ds4Error(
            f"--deep cannot load torch ({error!s:.120}); {_MORE_MEMORY}, or drop --deep"
        ) from None
    from rich import progress
    from rich.console import Console

    from vllm_ds4_overlay.checkpoint.inspection import first_few
    from vllm_ds4_overlay.checkpoint.rejoin import check_file

    torch.set_num_threads(1)  # the copies are small, and on a busy host more threads only spin
    console, faults = Console(stderr=True), list[str]()
    shown = (progress.BarColumn(), progress.DownloadColumn(binary_units=True))
    with progress.Progress(*shown, progress.TimeRemainingColumn(), console=console) as bar:
        task = bar.add_task("", total=found.split_bytes)
        for number, (path, specs) in enumerate(found.split.items(), 1):
            faults += check_file(path, specs, plan, lambda s: bar.advance(task, s.nbytes))
            if not console.is_terminal:  # where no bar moves
                console.print(f"{number} of {len(found.split)} files")
    found.problems += first_few(faults)
    return sum(map(len, found.split.values())) - len(faults)

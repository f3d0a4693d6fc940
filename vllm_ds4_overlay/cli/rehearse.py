"""`vllm-ds4 rehearse`."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vllm_ds4_overlay.base.columns import columns
from vllm_ds4_overlay.base.log import as_paragraph
from vllm_ds4_overlay.base.units import GIB
from vllm_ds4_overlay.cli.plan import JsonOption
from vllm_ds4_overlay.cli.running import progress_printer, unwind_on_signals
from vllm_ds4_overlay.cli.serve import VLLM_FLAGS, OverridesArgument
from vllm_ds4_overlay.hardware.cards import CARDS, find_card

if TYPE_CHECKING:
    from vllm_ds4_overlay.lab.rehearsal.report import RehearsalReport, Step

_NO_NUMBER = "No number was computed: this says nothing about the answers or the speed."


def rehearse(
    context: typer.Context,
    profile: Annotated[
        str, typer.Argument(metavar="PROFILE", help="A bundled profile's name, or a file.")
    ],
    gpu: Annotated[str, typer.Option(metavar="NAME", help=f"The card: {', '.join(CARDS)}.")],
    overrides: OverridesArgument = None,
    layers: Annotated[
        int | None, typer.Option(metavar="N", help="Keep only the first N layers; 4 has each kind.")
    ] = None,
    all_kernels: Annotated[
        bool, typer.Option("--all-kernels", help="Also compile the variants that nothing launches.")
    ] = False,
    log: Annotated[Path | None, typer.Option(metavar="FILE", help="Keep vLLM's log.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Start a profile on a null GPU: vLLM's real CUDA code, with no GPU and no weights."""
    from vllm_ds4_overlay.lab.rehearsal import run
    from vllm_ds4_overlay.launch.command import read_deployment
    from vllm_ds4_overlay.launch.profile import load_profile

    unwind_on_signals()
    card, progress = find_card(gpu), progress_printer()
    deployment = read_deployment(load_profile(profile, overrides or ()), context.meta[VLLM_FLAGS])
    report = run.rehearse(
        deployment, card, progress, layers=layers, all_kernels=all_kernels, log_path=log
    )
    if as_json:
        head = {"format": "vllm-ds4-rehearsal", "version": 1, "profile": deployment.profile.name}
        head |= {"gpu": card.key, "layers": layers, "starts": report.starts, "computed": False}
        print(json.dumps(head | asdict(report), indent=2))
    else:
        title = f"{deployment.profile.name} on {deployment.cluster.world_size} x {card.name}"
        title += f", cut to {layers} layers" * (layers is not None)
        print(*_paragraphs(title, report), sep="\n\n")
    if not report.starts:
        raise typer.Exit(1)


def _paragraphs(title: str, report: "RehearsalReport") -> Iterator[str]:
    yield from map(as_paragraph, report.plan)
    if report.memory:
        rows = [["GPU", "budget", "weights", "workspaces and graphs", "peak activations"]]
        for rank, *sizes in (asdict(one).values() for one in report.memory):
            rows.append([str(rank), *("-" if n is None else f"{n / GIB:.2f} GiB" for n in sizes)])
        yield columns(rows, "<>>>>")
    if report.steps:
        rows = [["step", "requests", "tokens", "kernels", "our all-reduces", "NCCL's", "graphs"]]
        shown = [*_ends(report, "prefill"), *_ends(report, "decode")]
        yield columns([*rows, *([*map(str, asdict(s).values())] for s in shown)], "<>>>>>>")
    if report.unknown_calls:
        listed = ", ".join(report.unknown_calls)
        yield f"These unknown CUDA calls return no data, and were let pass: {listed}"
    if report.starts:
        yield f"{title}: starts, with {report.kv_tokens:,} KV tokens.\n{_NO_NUMBER}"
    else:
        lines = [f"{title}: does not start.", f"While: {report.phase}", f"Error: {report.error}"]
        yield "\n".join([*lines, *[f"Cause: {report.cause}"] * bool(report.cause), _NO_NUMBER])


def _ends(report: "RehearsalReport", kind: str) -> list["Step"]:
    """The smallest and the largest step of a kind."""
    steps = sorted((step for step in report.steps if step.kind == kind), key=lambda s: s.tokens)
    return list(dict.fromkeys(steps[:1] + steps[-1:]))

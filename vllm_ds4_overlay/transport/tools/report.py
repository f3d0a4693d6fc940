"""Formats soak and benchmark reports, as text and as a plot."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vllm_ds4_overlay.base.columns import columns
from vllm_ds4_overlay.base.units import format_bytes

Run = dict[str, Any]


def machine_of(devices: Sequence[tuple[str, str, str]]) -> Run:
    names, _, software = zip(*devices, strict=True)
    return {"hardware": sorted(set(names)), "software": software[0]}


def as_text(run: Run) -> str:
    heading = f"{run['ranks']} {run['arrangement']}: {', '.join(run['hardware'])}"
    return "\n".join([heading, *(_bench_lines(run) if "sizes" in run else _soak_lines(run))])


def _soak_lines(run: Run) -> Iterator[str]:
    for placement, result in run["placements"].items():
        detail = result.get("reason")
        if launches := result.get("launches"):
            detail = (
                f"{sum(launches.values()):,} launches per rank ({launches['eager']:,} eager, "
                f"{launches['graph']:,} replayed, {launches['two_streams']:,} on two streams)"
            )
        yield f"  {placement}  {result['verdict']}: {detail}"


def _bench_lines(run: Run) -> list[str]:
    names, baseline = _candidates(run), run["baseline"]
    compared = "AllReduce" in names
    table = [["size", *names, *([f"{baseline} / AllReduce"] if compared else [])]]
    for row in run["sizes"]:
        times = row["microseconds"]
        cells = [f"{times[name]:,.1f}" if name in times else "-" for name in names]
        if compared:
            cells.append(f"{times[baseline] / times['AllReduce']:.1f}x")
        table.append([format_bytes(row["bytes"]), *cells])
    unit = f"microseconds per call, bf16; load average at the start {run['load_average']}"
    return [unit, columns(table, ">" * len(table[0])), *run["notes"]]


def bench_plot(runs: list[Run], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(6.5, 4.5 * len(runs)), 4.5), layout="constrained")
    figure.suptitle(", ".join(runs[0]["hardware"]))
    (panels,) = figure.subplots(1, len(runs), sharey=True, squeeze=False)
    names = list(dict.fromkeys(name for run in runs for name in _candidates(run)))
    for run, panel in zip(runs, panels, strict=True):
        for name in _candidates(run):
            rows = [row for row in run["sizes"] if name in row["microseconds"]]
            points = [row["bytes"] for row in rows], [row["microseconds"][name] for row in rows]
            style = "--." if name.endswith("-shot") else "-o"
            panel.loglog(*points, style, label=name, color=f"C{names.index(name)}")
        sizes = [row["bytes"] for row in run["sizes"]]
        panel.set_xticks(sizes, map(format_bytes, sizes), rotation=45)
        panel.set_xticks([], minor=True)
        panel.set_title(f"{run['ranks']} {run['arrangement']}")
        panel.grid(alpha=0.3)
        panel.legend(fontsize="small")
    panels[0].set_ylabel("microseconds per call")
    figure.savefig(path, dpi=120)


def _candidates(run: Run) -> list[str]:
    return list(dict.fromkeys(name for row in run["sizes"] for name in row["microseconds"]))

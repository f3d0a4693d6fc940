"""The report's figures, as SVG, in which each configuration has a colour."""

import io
import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from vllm_ds4_overlay.client.bench.loading import load
from vllm_ds4_overlay.client.bench.result import FIGURES, Kind, Result
from vllm_ds4_overlay.client.bench.tables import accepted
from vllm_ds4_overlay.client.display import excerpt

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MARKERS = "osD^v<>"
_SETTINGS = ("profile", "arguments", "labels")
_STYLE: Any = {
    "text.parse_math": False,  # labels are file names
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
}


@dataclass(frozen=True)
class Series:
    name: str
    result: Result
    colour: str
    marker: str  # tells apart the results of one kind that share a colour


def load_series(paths: Sequence[Path]) -> list[Series]:
    stems_differ = len({path.stem for path in paths}) == len(paths)
    configurations: dict[tuple[str, int], int] = {}
    seen: Counter[tuple[str, str]] = Counter()
    found: list[Series] = []
    for path in paths:
        name = path.stem if stems_differ else f"{path.parent.name}/{path.stem}"
        for result in load(path):
            recorded = json.dumps([result.server.get(n) for n in ("model", "version", *_SETTINGS)])
            seen[recorded, result.kind] += 1
            # Two runs that recorded no settings may be of anything, so they count as different.
            has_settings = any(map(result.server.get, _SETTINGS))
            key = (recorded, 1 if has_settings else seen[recorded, result.kind])
            colour = _COLOURS[configurations.setdefault(key, len(configurations)) % len(_COLOURS)]
            alike = sum((s.colour, s.result.kind) == (colour, result.kind) for s in found)
            found.append(Series(name, result, colour, _MARKERS[alike % len(_MARKERS)]))
    return found


def plots(kind: Kind, results: Sequence[Series]) -> list[tuple[str, bytes]]:
    """Draws one kind of result. A colour is always a configuration, so each context has a plot."""
    with matplotlib.rc_context(_STYLE):
        if kind == "decode":
            contexts = sorted({cell.context for one in results for cell in accepted(one.result)})
            drawn = [_curves(results, "decode_tok_s", context) for context in contexts]
            top = max((axes.get_ylim()[1] for axes in drawn), default=0)
            for axes in drawn:
                axes.set_ylim(top=top)
        elif kind == "prefill":
            drawn = [_curves(results, "prefill_tok_s", None)]
        else:
            drawn = [_requests(results, name) for name in ("decode_tok_s", "ttft_s")]
        drawn.append(_acceptance(results))
        return [(axes.get_title(), _svg(axes)) for axes in drawn if axes.has_data()]


def _axes(title: str, x_label: str) -> Any:
    axes = Figure(figsize=(5.4, 3.6)).subplots()
    axes.set(title=title, xlabel=x_label)
    return axes


def _svg(axes: Any) -> bytes:
    axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.18), frameon=False, fontsize="small")
    image = io.BytesIO()
    axes.figure.savefig(image, format="svg", bbox_inches="tight", metadata={"Date": None})
    return image.getvalue()


def _line(axes: Any, series: Series, xs: Sequence[int], ys: Sequence[float]) -> None:
    label = f" {excerpt(series.name, 40)}"  # a leading underscore would hide it from the legend
    axes.plot(xs, ys, marker=series.marker, markersize=5, color=series.colour, label=label)


def _curves(results: Sequence[Series], figure: str, context: int | None) -> Any:
    """A figure by streams at one context; or, with no context, by the prompt's length."""
    if context is None:
        axes, along = _axes(FIGURES[figure], "prompt tokens"), "context"
    else:
        axes, along = _axes(f"{FIGURES[figure]}, context {context:,}", "streams"), "concurrency"
    ticks: set[int] = set()
    for one in results:
        measured = [cell for cell in one.result.cells if context in (None, cell.context)]
        if not (cells := [c for c in accepted(one.result) if c in measured and getattr(c, figure)]):
            continue
        xs, spreads = [getattr(c, along) for c in cells], [getattr(c, figure) for c in cells]
        medians = [spread.median for spread in spreads]
        # The line breaks at a rejected cell, or it would show a value there.
        points = dict.fromkeys((getattr(cell, along) for cell in measured), math.nan)
        points.update(zip(xs, medians, strict=True))
        _line(axes, one, list(points), list(points.values()))
        axes.vlines(xs, [s.min for s in spreads], [s.max for s in spreads], color=one.colour)
        fills = ["white" if cell.capacity_limited else one.colour for cell in cells]
        axes.scatter(xs, medians, 30, fills, marker=one.marker, edgecolors=one.colour, zorder=3)
        ticks.update(xs)
    if ticks:
        axes.set_xscale("log", base=2)
        axes.set_xticks(sorted(ticks), [_short(tick) for tick in sorted(ticks)])
        axes.minorticks_off()
    return axes


def _short(count: int) -> str:
    return f"{count // 1024}K" if count >= 2048 and not count % 1024 else f"{count:,}"


def _requests(results: Sequence[Series], figure: str) -> Any:
    axes = _axes(FIGURES[figure], "request")
    axes.xaxis.get_major_locator().set_params(integer=True)
    for one in results:
        for cell in accepted(one.result):
            if values := [getattr(sample, figure) for sample in cell.samples]:
                _line(axes, one, range(1, len(values) + 1), values)
    return axes


def _acceptance(results: Sequence[Series]) -> Any:
    axes = _axes("draft acceptance %", "draft position")
    axes.xaxis.get_major_locator().set_params(integer=True)
    for one in results:
        parts = [cell.draft_acceptance for cell in accepted(one.result) if cell.draft_acceptance]
        if parts and (total := parts[0].total(parts)):
            percents = [100 * share for share in total.by_position]
            _line(axes, one, range(1, len(percents) + 1), percents)
    return axes

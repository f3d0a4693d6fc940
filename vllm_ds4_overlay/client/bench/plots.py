"""The report's figures, as SVG."""

import io
import math
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from vllm_ds4_overlay.client.bench.result import FIGURES, Kind
from vllm_ds4_overlay.client.bench.series import Series
from vllm_ds4_overlay.client.bench.tables import accepted
from vllm_ds4_overlay.client.display import excerpt

_STYLE: Any = {
    "text.parse_math": False,  # labels are file names
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
}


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

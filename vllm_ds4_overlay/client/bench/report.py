"""One HTML page that needs nothing else: no script, no link, and every value escaped."""

import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import jinja2

from vllm_ds4_overlay.client.bench import tables
from vllm_ds4_overlay.client.bench.compare import Comparison, compare
from vllm_ds4_overlay.client.bench.plots import Series, load_series, plots
from vllm_ds4_overlay.client.bench.result import FIGURES, Kind, Result

_TITLES = {
    "decode": "Sustained decode",
    "prefill": "Cold prefill",
    "tg": "One conversation (TG-v1)",
    "coding": "Coding task",
}


@dataclass(frozen=True)
class _Section:
    kind: Kind
    title: str
    entries: list[tuple[Series, Comparison | None]]  # the baseline first
    plots: list[tuple[str, str]]  # each caption, and its image in base64


def page(paths: Sequence[Path]) -> str:
    everything = load_series(paths)
    kinds = dict.fromkeys(series.result.kind for series in everything)
    template = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    return jinja2.Template(template, autoescape=True).render(
        sections=[_section(k, [s for s in everything if s.result.kind == k]) for k in kinds],
        rejections=_once(everything, tables.rejections),
        notes=_once(everything, tables.notes),
        span=_span,
        tables=tables,
    )


def _section(kind: Kind, series: list[Series]) -> _Section:
    first, *others = series
    entries = [(first, None), *((one, compare([first.result], [one.result])) for one in others)]
    images = [(title, base64.b64encode(svg).decode()) for title, svg in plots(kind, series)]
    return _Section(kind, _TITLES[kind], entries, images)


def _span(result: Result) -> str:
    """The lowest and the highest cell of the figure that the protocol is about."""
    figure = tables.headline(result.kind)
    spreads = filter(None, (getattr(cell, figure) for cell in tables.accepted(result)))
    if not (medians := [spread.median for spread in spreads]):
        return "no accepted cell"
    ends = dict.fromkeys(map(tables.number, (min(medians), max(medians))))
    return f"{' to '.join(ends)} {FIGURES[figure]}"


def _once(everything: list[Series], lines_of: Callable[[Result], list[str]]) -> dict[str, str]:
    """Each caveat, with the results that it is about."""
    about: dict[str, dict[str, None]] = {}
    for series in everything:
        for line in lines_of(series.result):
            about.setdefault(line, {})[series.name] = None
    total = len({series.name for series in everything})
    return {
        line: "All results" if len(names) == total > 1 else ", ".join(names)
        for line, names in about.items()
    }

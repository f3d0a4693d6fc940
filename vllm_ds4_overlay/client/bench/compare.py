"""Two results side by side, and which of their differences can be believed."""

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Literal, get_args

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.client.bench import tables
from vllm_ds4_overlay.client.bench.result import FIGURES, Cell, Kind, Result, Spread
from vllm_ds4_overlay.client.display import Grid, print_wrapped
from vllm_ds4_overlay.client.records import Record

PROVISIONAL_BELOW = 0.05
_COMPARED = {
    "decode": ("decode_tok_s", "itl_ms"),
    "prefill": ("prefill_tok_s",),
    "tg": ("decode_tok_s", "ttft_s"),
    "coding": ("decode_tok_s",),
}
Verdict = Literal["better", "worse", "provisional", "rejected", "unmatched"]


class Row(Record):
    kind: Kind
    context: int
    concurrency: int
    figure: str
    a: Spread | None
    b: Spread | None
    change: float | None  # of B, relative to A
    verdict: Verdict
    why: str


class Comparison(Record):
    format: Literal["vllm-ds4-compare"] = "vllm-ds4-compare"
    version: Literal[1] = 1
    rows: list[Row]
    settings: dict[str, tuple[str | None, str | None]]  # only those that differ
    remarks: list[str]

    def summary(self, kind: Kind) -> str:
        """How B did in the figure that the protocol is about."""
        rows = [r for r in self.rows if (r.kind, r.figure) == (kind, tables.headline(kind))]
        verdicts = Counter(row.verdict for row in rows)
        counts = ", ".join(f"{verdicts[v]} {v}" for v in get_args(Verdict) if verdicts[v])
        cells = f"{len(rows)} cell{'s' * (len(rows) != 1)}: {counts or 'nothing to compare'}"
        changes = [row.change for row in rows if row.change is not None]
        return f"{statistics.median(changes):+.1%} at the median; {cells}" if changes else cells

    def row_grid(self, kind: Kind, figure: str) -> Grid:
        cell = "context x streams" if kind == "decode" else "context"
        rows = [_texts(row) for row in self.rows if (row.kind, row.figure) == (kind, figure)]
        return Grid(
            (cell, f"A {FIGURES[figure]}", f"B {FIGURES[figure]}", "B vs A", "verdict"), rows
        )

    def distinct_grids(self, kind: Kind) -> list[Grid]:
        """Leaves out decode's ITL, which only mirrors its rate."""
        return [self.row_grid(kind, figure) for figure in _COMPARED[kind] if figure != "itl_ms"]

    def settings_grid(self) -> Grid:
        rows = [(name, a or "-", b or "-") for name, (a, b) in self.settings.items()]
        return Grid(("setting that differs", "A", "B"), rows)

    def print(self) -> None:
        for kind in dict.fromkeys(row.kind for row in self.rows):
            print_wrapped(f"{kind}, B against A: {self.summary(kind)}")
            for figure in _COMPARED[kind]:
                print()
                self.row_grid(kind, figure).print_wrapped()
            print()
        if self.settings:
            self.settings_grid().print_wrapped()
        else:
            print("No recorded setting differs.")
        sides: dict[str, list[str]] = {}
        for side, _, text in (remark.partition(": ") for remark in self.remarks):
            sides.setdefault(text, []).append(side)
        print("\n" * bool(sides), end="")
        for text, about in sides.items():
            print_wrapped(f"{' and '.join(sorted(about))}: {text}")


def _texts(row: Row) -> tuple[str, ...]:
    return (
        f"{row.context:,}" + f" x {row.concurrency}" * (row.kind == "decode"),
        *(tables.with_range(row.a), tables.with_range(row.b)),
        "-" if row.change is None else f"{row.change:+.1%}",
        f"{row.verdict} ({row.why})" if row.why else row.verdict,
    )


def compare(first: Sequence[Result], second: Sequence[Result]) -> Comparison:
    pairs = [(a, b) for a in first for b in second if a.kind == b.kind]
    if not pairs:
        held = ["/".join(result.kind for result in side) for side in (first, second)]
        raise BadInputError(f"{held[0]} and {held[1]} are different protocols: compare like kinds")
    comparison = Comparison(rows=[], settings={}, remarks=[])
    remarks = []
    for a, b in pairs:
        cells_a, cells_b = ({(c.context, c.concurrency): c for c in r.cells} for r in (a, b))
        comparison.rows += [
            _row(a.kind, key, figure, cells_a.get(key), cells_b.get(key), a, b)
            for key in sorted(cells_a | cells_b)
            for figure in _COMPARED[a.kind]
        ]
        facts_a, facts_b = tables.facts(a), tables.facts(b)
        comparison.settings |= {
            name: (facts_a.get(name), facts_b.get(name))
            for name in facts_a | facts_b
            if facts_a.get(name) != facts_b.get(name)
        }
        for side, result in (("A", a), ("B", b)):
            remarks += [f"{side}: {line}" for line in tables.rejections(result)]
            remarks += [f"{side}: {line}" for line in tables.notes(result)]
    comparison.remarks = list(dict.fromkeys(remarks))
    return comparison


def _row(
    kind: Kind, key: tuple[int, int], figure: str, a: Cell | None, b: Cell | None, *results: Result
) -> Row:
    old, new = getattr(a, figure, None), getattr(b, figure, None)
    change: float | None = None
    verdict: Verdict
    if any(item and item.rejected for item in (a, b, *results)):
        verdict, why = "rejected", ""
    elif not (a and b and old and new and old.median):
        verdict, why = "unmatched", ""
    else:
        change = new.median / old.median - 1
        verdict, why = _verdict(old, new, higher_is_better=figure.endswith("tok_s"))
        if a.capacity_limited or b.capacity_limited:
            why = ", ".join(filter(None, (why, "capacity-limited")))
    where = {"kind": kind, "context": key[0], "concurrency": key[1], "figure": figure}
    found = {"a": old, "b": new, "change": change, "verdict": verdict, "why": why}
    return Row.model_validate(where | found)


def _verdict(old: Spread, new: Spread, higher_is_better: bool) -> tuple[Verdict, str]:
    if abs(new.median - old.median) < PROVISIONAL_BELOW * old.median:
        return "provisional", f"under {PROVISIONAL_BELOW:.0%}"
    if old.min <= new.max and new.min <= old.max:
        return "provisional", "inside the spread"
    why = "spread unknown" if min(old.samples, new.samples) < 2 else ""
    return "better" if (new.median > old.median) == higher_is_better else "worse", why

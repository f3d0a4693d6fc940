"""Results as text."""

from collections.abc import Iterator, Mapping
from typing import Any

from vllm_ds4_overlay.client.bench.result import FIGURES, Cell, Result, Sample, Spread
from vllm_ds4_overlay.client.display import Grid, printable


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def with_range(spread: Spread | None) -> str:
    if spread is None:
        return "-"
    span = f" ({number(spread.min)}-{number(spread.max)})" if spread.samples > 1 else ""
    return number(spread.median) + span


def headline(kind: str) -> str:
    return "prefill_tok_s" if kind == "prefill" else "decode_tok_s"


def accepted(result: Result) -> list[Cell]:
    return [] if result.rejected else [cell for cell in result.cells if not cell.rejected]


def place(item: Cell | Sample) -> str:
    streams = f", {item.concurrency} streams" if item.concurrency > 1 else ""
    return f"context {item.context:,}{streams}"


def sample_line(sample: Sample) -> str:
    values = {label: getattr(sample, name) for name, label in FIGURES.items()}
    parts = [f"{label} {number(value)}" for label, value in values.items() if value is not None]
    parts += ["capacity-limited"] * sample.capacity_limited
    parts += [f"REJECTED ({rejection})" for rejection in sample.rejected]
    return f"{place(sample)}: {', '.join(parts)}"


def cell_grid(result: Result) -> Grid:
    """Medians, and the range of the figure that the protocol is about."""
    rows = [_row(result, cell) for cell in result.cells]
    shown = [title for title in (rows or [{}])[0] if any(row[title] for row in rows)]
    return Grid(shown, [[row[title] for title in shown] for row in rows])


def _row(result: Result, cell: Cell) -> dict[str, str]:
    lengths = sorted(s.prompt_tokens for s in cell.samples if s.prompt_tokens)
    row = {
        "context": f"{cell.context:,}",
        "streams": str(cell.concurrency) if result.kind == "decode" else "",
        "prompt": f"{lengths[len(lengths) // 2]:,}" if lengths else "",
    }
    for name, label in FIGURES.items():
        spread = getattr(cell, name)
        is_headline = name == headline(result.kind)
        row[label] = with_range(spread) if is_headline else number(spread.median) if spread else ""
    row["draft"] = str(cell.draft_acceptance or "")
    marks = ["REJECTED"] * bool(cell.rejected or result.rejected)
    row["mark"] = ", ".join(marks + ["capacity-limited"] * cell.capacity_limited)
    return row


def rejections(result: Result) -> list[str]:
    lines = [f"Rejected ({rejection})" for rejection in result.rejected]
    lines += [f"Rejected, {place(c)} ({r})" for c in result.cells for r in c.rejected]
    return list(dict.fromkeys(lines))


def notes(result: Result) -> list[str]:
    samples = [*result.warmup, *(sample for cell in result.cells for sample in cell.samples)]
    lines = ["The run did not finish."] * (not result.complete)
    lines += [*result.notes, *(note for sample in samples for note in sample.notes)]
    return list(dict.fromkeys(lines))


def print_result(result: Result) -> None:
    if result.cells:
        cell_grid(result).print()
    for line in rejections(result) + notes(result):
        print(printable(line))


def facts(result: Result) -> dict[str, str]:
    return dict(_flatten({**result.settings, "server": result.server}))


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in tree.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            value = {str(index): item for index, item in enumerate(value)}
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        elif value is not None:
            is_whole = isinstance(value, float) and value.is_integer()
            yield f"{prefix}{name}", str(int(value) if is_whole else value)

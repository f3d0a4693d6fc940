"""Plain aligned columns. Nothing is wrapped, cut or read as markup, so a row can be pasted."""

from collections.abc import Iterable, Sequence


def columns(rows: Iterable[Sequence[str]], alignments: str) -> str:
    """`alignments` has a `<` or a `>` for each column."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(alignments, widths, strict=False)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)

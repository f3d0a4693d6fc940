"""Terminal output. Much of it came from a server or a stranger's file, so none of it is markup."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from rich import box
from rich.console import Console
from rich.status import Status
from rich.table import Table
from rich.text import Text


def printable(text: str) -> str:
    """One line, without the control characters that would drive a terminal."""
    return "".join(c if c.isprintable() else "?" for c in " ".join(text.split()))


def excerpt(text: str, length: int = 240) -> str:
    return printable(text[:length]) + ("..." if len(text) > length else "")


@dataclass(frozen=True)
class Grid:
    """A table of plain text, for the terminal and the report alike."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def print(self) -> None:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        console, lines = Console(), [list(map(printable, row)) for row in (self.header, *self.rows)]
        columns = list(zip(*lines, strict=True))
        widths = [max(map(len, column)) for column in columns]
        # On a narrow terminal, lines break between words, and so never inside a number.
        least = [min(24, max(map(len, " ".join(column).split()))) for column in columns]
        while console.is_terminal and sum(widths) + 2 * len(widths) > console.width:
            slack, loosest = max((width - least[n], n) for n, width in enumerate(widths))
            if not slack:
                break
            widths[loosest] -= 1
        for title, width in zip(lines[0], widths, strict=True):
            table.add_column(Text(title), width=width, overflow="fold")
        for row in lines[1:]:
            table.add_row(*map(Text, row))
        console.width = sum(widths) + 2 * len(widths)
        console.print(table)


@dataclass(frozen=True)
class Progress:
    """On stderr: a line for each finished step and, on a terminal, a live line for this one."""

    status: Status

    @classmethod
    @contextmanager
    def shown(cls) -> Iterator[Self]:
        # Drawing runs on a thread that competes with the streams, so it is rare.
        with Console(stderr=True).status("", refresh_per_second=2) as status:
            yield cls(status)

    def now(self, text: str) -> None:
        self.status.update(Text(printable(text)))

    def say(self, text: str) -> None:
        self.status.console.print(Text(printable(text)), soft_wrap=True)

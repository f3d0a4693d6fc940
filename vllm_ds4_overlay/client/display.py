"""Terminal output. Much of it came from a server or a stranger's file, so none of it is markup."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from rich.console import Console
from rich.status import Status
from rich.table import Column, Table
from rich.text import Text

from vllm_ds4_overlay.base.columns import columns

_WIDTH = 100


def printable(text: str) -> str:
    """One line, without the control characters that would drive a terminal."""
    return "".join(c if c.isprintable() else "?" for c in " ".join(text.split()))


def excerpt(text: str, length: int = 240) -> str:
    return printable(text[:length]) + ("..." if len(text) > length else "")


def print_wrapped(item: str | Table) -> None:
    """Prints within 100 columns. Nothing is cut off."""
    console = Console(width=_WIDTH, color_system=None)
    with console.capture() as captured:
        console.print(Text(printable(item)) if isinstance(item, str) else item)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


@dataclass(frozen=True)
class Grid:
    """A table of plain text, for the terminal and the report alike."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def print(self) -> None:
        lines = [list(map(printable, row)) for row in (self.header, *self.rows)]
        print(columns(lines, "<" * len(self.header)))

    def print_wrapped(self) -> None:
        titles = (Column(Text(title), overflow="fold") for title in self.header)
        table = Table(*titles, box=None, pad_edge=False)
        for row in self.rows:
            table.add_row(*(Text(printable(value)) for value in row))
        print_wrapped(table)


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

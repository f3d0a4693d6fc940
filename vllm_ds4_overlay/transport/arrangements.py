"""The ways to lay out the ranks of a soak or a benchmark."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Arrangement:
    summary: str
    gpus: Literal["none", "one", "each"] = "none"
    threads: bool = False

    def gpus_needed(self, world: int) -> int:
        return {"none": 0, "one": 1, "each": world}[self.gpus]


ARRANGEMENTS = {
    "gpus": Arrangement("processes with a GPU each", "each"),
    "streams": Arrangement("streams on one GPU", "one", threads=True),
    "one-gpu": Arrangement("processes taking turns on one GPU", "one"),
    "cpu": Arrangement("CPU processes"),
    "cpu-threads": Arrangement("CPU threads", threads=True),
}

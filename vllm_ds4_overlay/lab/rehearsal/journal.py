"""What the processes of a rehearsal tell the command: one JSON object a line, in one file.

The null GPU itself writes `refused`, `unknown` and `unanswered` there.
"""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from tempfile import gettempdir
from typing import Any

from vllm_ds4_overlay.base.variables import Variable


def shared_folder() -> Path:
    """The scratch folder that all ranks and nodes of a rehearsal see."""
    journal = os.environ.get(Variable.NULL_GPU_JOURNAL)
    return Path(journal).parent if journal else Path(gettempdir())


def note(event: str, **facts: object) -> None:
    """For the processes on the null GPU."""
    if path := os.environ.get(Variable.NULL_GPU_JOURNAL):
        Journal(Path(path)).add(event, **facts)


@dataclass(frozen=True)
class Journal:
    path: Path

    def add(self, event: str, **facts: object) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps({"event": event, **facts}) + "\n")

    def events(self, event: str) -> list[dict[str, Any]]:
        *whole, _unfinished = self.path.read_text().split("\n")
        return [facts for facts in map(json.loads, whole) if facts.pop("event") == event]

    def texts(self, event: str) -> list[str]:
        return [facts["text"] for facts in self.events(event)]

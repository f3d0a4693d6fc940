"""The file that lists a port's latest failures, each with its date and its nodes' last lines."""

import re
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from vllm_ds4_overlay.supervisor.disk import attempt

KEPT_FAILURES = 20
KEPT_IN_A_ROW = 5  # so that a crash loop does not push out the failure that began it
_BEFORE_A_HEADING = re.compile(r"^(?==== \d{4}-\d\d-\d\dT)", re.MULTILINE)


class FailureLog:
    def __init__(self, path: Path) -> None:
        self.path = path
        earlier = attempt(lambda: path.read_text(encoding="utf-8", errors="replace")) or ""
        self._entries = deque(filter(None, _BEFORE_A_HEADING.split(earlier)), KEPT_FAILURES)

    def add(self, timestamp: str, reason: str, lines: Sequence[str], in_a_row: int) -> str:
        """Returns the file's new text, which has the latest failure last."""
        if in_a_row > KEPT_IN_A_ROW and self._entries:
            self._entries.pop()
        series = f" (failure {in_a_row} in a row)" if in_a_row > 1 else ""
        self._entries.append("\n".join([f"=== {timestamp} {reason}{series}", *lines, ""]))
        return "".join(self._entries)

"""The state folder. It may be full, read-only or on a mount that hangs, and serving goes on."""

import os
import re
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from vllm_ds4_overlay.supervisor.background import attempt

KEPT_FAILURES = 20
KEPT_IN_A_ROW = 5  # so that a crash loop does not push out the failure that began it
_BEFORE_A_HEADING = re.compile(r"^(?==== \d{4}-\d\d-\d\dT)", re.MULTILINE)


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "vllm-ds4"


def store(path: Path, content: bytes) -> None:
    """Writes a file atomically, or removes it if there is no content.

    Logs can hold prompts, so only the owner may read it. Unlike `files.write_whole` it has one
    draft name, so being killed leaves no litter.
    """
    if not content:
        return path.unlink(missing_ok=True)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.new")
    draft.touch(mode=0o600)
    draft.write_bytes(content)
    draft.replace(path)


class FailureLog:
    """The file that lists a port's latest failures, each with its date and its last lines."""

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

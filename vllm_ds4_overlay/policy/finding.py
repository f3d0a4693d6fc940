"""The result of one check of a host."""

from dataclasses import dataclass
from enum import StrEnum


class Status(StrEnum):
    OK = "ok"
    WARN = "warn"
    FAIL = "fail"
    UNKNOWN = "unknown"  # it could not be checked
    SKIP = "skip"  # it does not apply here


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    text: str
    fix: str = ""

    def __post_init__(self) -> None:
        assert self.fix or self.status in (Status.OK, Status.SKIP), "a finding comes with its fix"

    def __str__(self) -> str:
        return f"{self.text}; {self.fix}"

    def as_row(self) -> str:
        """The finding as the doctor prints it."""
        label = self.status.upper() if self.status in (Status.WARN, Status.FAIL) else self.status
        line = f"{label:<8}{self.check:<12}{self.text}"
        return f"{line}\n{'':<20}fix: {self.fix}" if self.fix else line

"""How long the supervisor waits for what. All times are in seconds."""

import math
from dataclasses import dataclass

from vllm_ds4_overlay.base.errors import BadInputError

_LONGEST = 10**6
_SHORTEST_STALL = 3  # a few heartbeats


@dataclass(frozen=True)
class Drain:
    seconds: int
    by_vllm: bool  # the command itself waits for its requests after SIGTERM


@dataclass(frozen=True)
class Policy:
    """The time limits. A field that is named like an option holds that option's value."""

    stall_timeout: float = 30.0
    start_timeout: float = 600.0
    busy_timeout: float = 3600.0
    stop_timeout: float = 8.0
    peer_timeout: float | None = None
    max_restarts: int | None = None
    backoff: float = 5.0
    longest_backoff: float = 60.0
    stable_after: float = 600.0  # a run that has served this long ends a series of failures
    seconds_per_token: float = 0.005  # a GPU's work on a step cannot be seen, so it is allowed for
    failed_probes: int = 3

    def __post_init__(self) -> None:
        for name, least in (
            ("stall_timeout", _SHORTEST_STALL),
            ("start_timeout", 1),
            ("busy_timeout", self.stall_timeout),
            ("stop_timeout", 0),
            ("peer_timeout", 1),
            ("max_restarts", 0),
            ("backoff", 0),
        ):
            value = getattr(self, name)
            if value is not None and not least <= value <= _LONGEST:
                option = "--" + name.replace("_", "-")
                raise BadInputError(f"{option} must be from {least:g} to {_LONGEST}, not {value}")

    @property
    def may_give_up(self) -> bool:
        return self.max_restarts is not None or self.peer_timeout is not None

    @property
    def closed_timeout(self) -> float:
        return self.stall_timeout / 5

    @property
    def probe_timeout(self) -> float:
        return self.stall_timeout / 3

    @property
    def probe_interval(self) -> float:
        return min(2.0, self.stall_timeout / 15)

    @property
    def fault_stop_timeout(self) -> float:
        """The grace after a fault: short, as nothing drains and it adds to the outage."""
        return min(self.stop_timeout, 2.0)

    def delay(self, failures: int) -> float:
        """The wait before the restart that follows this many failures in a row."""
        if failures < 2:
            return 0.0
        doubled = math.ldexp(self.backoff, min(failures - 2, 64))
        return min(doubled, max(self.longest_backoff, self.backoff))

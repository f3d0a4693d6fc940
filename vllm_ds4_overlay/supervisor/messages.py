"""What the supervisor and a node's keeper say to each other: one JSON object a line."""

import json
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from vllm_ds4_overlay.supervisor.beat import Beat

PROTOCOL = 2
REPORT_PREFIX = f"ds4-keeper-{PROTOCOL} ".encode()  # a login script may print on the same stream
TICK_SECONDS = 0.5


class Stage(StrEnum):
    CLOSED = "closed"  # no keeper, and so nothing of ours
    WAITING = "waiting"
    PREPARED = "prepared"
    RUNNING = "running"
    ENDED = "ended"  # the command exited or the keeper was lost; some processes may be left


@dataclass(frozen=True)
class Checks:
    """A Python module that must find no failure on the node, and what it reads on stdin."""

    module: str
    request: str = field(repr=False)


@dataclass(frozen=True)
class Job:
    """The first line to a keeper. It goes through a pipe, so it may hold secrets."""

    key: str  # names this node of this service
    argv: Sequence[str]
    env: Mapping[str, str] = field(repr=False)
    remote: bool = False  # `env` is then only what a profile adds to that node's own
    address: str | None = None  # on the fabric; the node must have it
    rendezvous: tuple[str, int] | None = None  # the node must be able to reach it
    api: tuple[str, int] | None = None  # nothing may be listening there yet
    compared: bool = False  # with other nodes: report facts
    silence_timeout: float | None = None
    grace: float = 0.0  # for a stop that the supervisor is not there to order
    defaults: Mapping[str, str] = field(default_factory=dict)  # for variables that are not set
    checks: Checks | None = None


@dataclass(frozen=True)
class Order:
    """Every later line. Each one also shows that the supervisor is still there."""

    start: bool = False
    stop_within: float | None = None
    measure: bool = False  # scanning processes costs too much to do while all is well


@dataclass(frozen=True)
class Member(Beat):
    """A process's last beat, and what its keeper sees of it from outside."""

    pid: int = 0
    silent: bool = False
    stopped: bool = False
    exited: bool = False


@dataclass(frozen=True)
class Report:
    stage: Stage
    detail: str = ""  # what it waits for, or how it ended
    misconfigured: bool = False  # trying again would not help
    facts: Mapping[str, str] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    pid: int | None = None
    members: tuple[Member, ...] = ()
    # Counters, so that a report may be skipped. Only a change means anything.
    advance: int = 0  # the tree has read, written or allocated
    load: int = 0  # the tree has used the CPU, which a spinning wait does too
    api_load: int = 0  # the same, without the members: their polling says nothing about the API
    effort: int = 0  # a member has worked in a way that a wait does not


def encode(message: Job | Order | Report) -> bytes:
    return json.dumps(message, default=vars).encode() + b"\n"


def decode_job(line: bytes) -> Job:
    fields: dict[str, Any] = json.loads(line)
    fields["checks"] = fields["checks"] and Checks(**fields["checks"])
    return Job(**fields)


def decode_report(line: bytes) -> Report:
    fields: dict[str, Any] = json.loads(line)
    fields["stage"] = Stage(fields["stage"])
    fields["members"] = tuple(Member(**member) for member in fields["members"])
    return Report(**fields)


def describe_exit(who: str, status: int) -> str:
    if status < 0:
        return f"{who} was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"{who} exited with status {status}"

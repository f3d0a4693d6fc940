"""The JSON messages between the supervisor and its agents, and the view that they add up to."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from vllm_ds4_overlay.base.heartbeat import Beat

PROTOCOL = 4
REPORT_PREFIX = f"ds4-agent-{PROTOCOL} ".encode()  # a login script may print on the same stream
TICK_SECONDS = 0.5


class Stage(StrEnum):
    CLOSED = "closed"  # no agent, and so nothing of ours
    WAITING = "waiting"
    PREPARED = "prepared"
    RUNNING = "running"
    ENDED = "ended"  # the command exited or the agent was lost; some processes may be left


@dataclass(frozen=True)
class Checks:
    """A Python module that must find no failure on the node, and what it reads on stdin."""

    module: str
    request: str = field(repr=False)  # a JSON object

    def beside_server(self) -> "Checks":
        """These checks for a host where the server that is to be replaced still runs."""
        return Checks(self.module, json.dumps(json.loads(self.request) | {"beside_server": True}))


@dataclass(frozen=True)
class Job:
    """What an agent is to run: its first line. It goes through a pipe, so it may hold secrets."""

    key: str  # names this node of this service
    argv: Sequence[str]
    env: Mapping[str, str] = field(repr=False)
    own_vllm: bool = False  # the command's `vllm` is that of the agent's Python, and not PATH's
    remote: bool = False  # `env` is then only what a profile adds to that node's own
    address: str | None = None  # on the fabric; the node must have it
    rendezvous: tuple[str, int] | None = None  # the node must be able to reach it
    api: tuple[str, int] | None = None  # nothing may be listening there yet
    checkpoint: str | None = None  # set if there are other nodes to compare facts with
    silence_timeout: float | None = None
    grace: float = 0.0  # for a stop that the supervisor is not there to order
    defaults: Mapping[str, str] = field(default_factory=dict)  # for variables that are not set
    checks: Checks | None = None


@dataclass(frozen=True)
class Order:
    """Every later line to an agent. Each one also shows that the supervisor is still there."""

    start: bool = False
    stop_within: float | None = None
    measure: bool = False  # scanning processes costs too much to do while all is well


@dataclass(frozen=True)
class ProcessState(Beat):
    """A process's last beat, and what its agent sees of it from outside."""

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
    processes: tuple[ProcessState, ...] = ()
    # Counters, so that a report may be skipped. Only a change means anything.
    advance: int = 0  # the tree has read, written or allocated
    load: int = 0  # the tree has used the CPU, which a spinning wait does too
    api_load: int = 0  # the same without ranks and engine, whose polling says nothing of the API
    effort: int = 0  # a rank or the engine has worked in a way that a wait does not


class Answer(StrEnum):
    OK = "ok"
    CLOSED = "closed"
    ERROR = "error"
    TIMEOUT = "timeout"


@dataclass(frozen=True)
class Probe:
    answer: Answer = Answer.CLOSED
    detail: str = ""
    failures: int = 0  # in a row


@dataclass(frozen=True)
class NodeView:
    name: str
    report: Report = Report(Stage.CLOSED)
    reports: int = 0
    new_lines: int = 0  # log lines that are no repeats of earlier ones


@dataclass(frozen=True)
class View:
    """What the supervisor sees at one moment: with the time, all the input of its decisions."""

    nodes: tuple[NodeView, ...]  # the head first
    probe: Probe = Probe()
    stop_requested: bool = False
    restart_requested: bool = False

    @property
    def processes(self) -> list[ProcessState]:
        return [process for node in self.nodes for process in node.report.processes]

    def total(self, counter: str) -> int:
        return sum(getattr(node.report, counter) for node in self.nodes)

    def at(self, *stages: Stage) -> list[int]:
        return [n for n, node in enumerate(self.nodes) if node.report.stage in stages]


def encode(message: Job | Order | Report) -> bytes:
    return json.dumps(message, default=vars).encode() + b"\n"


def decode_job(line: bytes) -> Job:
    fields: dict[str, Any] = json.loads(line)
    fields["checks"] = fields["checks"] and Checks(**fields["checks"])
    return Job(**fields)


def decode_report(line: bytes) -> Report:
    fields: dict[str, Any] = json.loads(line)
    fields["stage"] = Stage(fields["stage"])
    fields["processes"] = tuple(ProcessState(**process) for process in fields["processes"])
    return Report(**fields)

"""The JSON messages between the supervisor, a node's agent and vLLM's processes."""

import contextlib
import json
import os
import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

PROTOCOL = 4
REPORT_PREFIX = f"ds4-agent-{PROTOCOL} ".encode()  # a login script may print on the same stream
TICK_SECONDS = 0.5
BEAT_SECONDS = 0.5
# Only a process's parent learns what ended it. It writes this in the log.
DEATH = re.compile(r"vllm-ds4: (pid \d+) was ended by signal .*")
_STDERR = 2
_SIGNAL_NAMES = {int(known): known.name for known in signal.Signals}


@dataclass(frozen=True)
class Beat:
    """The datagram that each vLLM process sends to the socket in `DS4_HEARTBEAT`."""

    rank: int | None  # None for the engine
    replica: int = 0  # the data-parallel index; only the ranks of one replica step in lockstep
    world_size: int = 1  # of all replicas, on all nodes
    begun: int = 0
    finished: int = 0
    tokens: int = 0  # of the largest step that may still be on the GPU
    moves: int = 0  # beats that found a long step running Python or a compiler
    location: str = ""  # where a long step is, as file:line
    failure: str = ""  # the transport's

    @property
    def name(self) -> str:
        name = "the engine" if self.rank is None else f"rank {self.rank}"
        return f"{name} of replica {self.replica}" if self.replica else name

    @property
    def in_step(self) -> bool:
        return self.begun > self.finished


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
    api_load: int = (
        0  # the same, without ranks and engine: their polling says nothing about the API
    )
    effort: int = 0  # a rank or the engine has worked in a way that a wait does not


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


def describe_exit(who: str, status: int) -> str:
    if status < 0:
        return f"{who} was ended by signal {-status} ({_SIGNAL_NAMES.get(-status, 'unnamed')})"
    return f"{who} exited with status {status}"


def log_death(pid: int, number: int) -> None:
    """Tells the supervisor that a child was ended by this signal."""
    with contextlib.suppress(OSError):  # the supervisor may be gone
        os.write(_STDERR, f"vllm-ds4: {describe_exit(f'pid {pid}', -number)}\n".encode())

"""What vLLM's processes tell the supervisor: their beats, and how their children ended."""

import contextlib
import os
import re
import signal
from dataclasses import dataclass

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


def describe_exit(who: str, status: int) -> str:
    if status < 0:
        return f"{who} was ended by signal {-status} ({_SIGNAL_NAMES.get(-status, 'unnamed')})"
    return f"{who} exited with status {status}"


def log_death(pid: int, number: int) -> None:
    """Tells the supervisor that a child was ended by this signal."""
    with contextlib.suppress(OSError):  # the supervisor may be gone
        os.write(_STDERR, f"vllm-ds4: {describe_exit(f'pid {pid}', -number)}\n".encode())

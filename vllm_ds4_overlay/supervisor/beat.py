"""What each vLLM process tells its node's keeper, as one JSON datagram twice a second."""

from dataclasses import dataclass

SOCKET_VARIABLE = "DS4_HEARTBEAT"  # an abstract Unix socket: no file to clean up, no disk to fill
PULSE_SECONDS = 0.5


@dataclass(frozen=True)
class Beat:
    rank: int | None  # None for the engine
    replica: int = 0  # the data-parallel index; only the ranks of one replica step in lockstep
    world_size: int = 1  # of all replicas, on all nodes
    begun: int = 0
    finished: int = 0
    tokens: int = 0  # of the largest step that may still be on the GPU
    moves: int = 0  # pulses that found a long step running Python or a compiler
    place: str = ""  # where a long step is, as file:line
    failure: str = ""  # the transport's

    @property
    def name(self) -> str:
        name = "the engine" if self.rank is None else f"rank {self.rank}"
        return f"{name} of replica {self.replica}" if self.replica else name

    @property
    def in_step(self) -> bool:
        return self.begun > self.finished

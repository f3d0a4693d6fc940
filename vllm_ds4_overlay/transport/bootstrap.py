"""The group over which ranks set up the all-reduce. A step that fails on one rank fails on all."""

import pickle
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from vllm_ds4_overlay.base.errors import Ds4Error

_LENGTH = struct.Struct("Q")
_USUAL_BYTES = 1024


class SetupFailedError(Ds4Error):
    """The host did not let some rank take a step. Every rank raises this, with the same text."""


class BootstrapGroup(ABC):
    rank: int
    size: int

    @abstractmethod
    def gather[T](self, value: T) -> list[T]:
        """Returns every rank's value, in rank order. It is also a barrier."""

    def all_gather_or_raise[T](self, step: Callable[[], T]) -> list[T]:
        """Runs `step` on every rank and gathers what it returns, which must pickle.

        A `Ds4Error` is a limit of the host, and becomes a `SetupFailedError`. Any other exception
        is a bug: its rank raises it again, and the others raise a `RuntimeError` that quotes it.
        """
        value: Any = None
        problem = None
        try:
            value = step()
        except Ds4Error as error:
            problem = _first_line(error)
        except Exception as error:  # The peers are about to wait for this rank.
            self.gather((f"{type(error).__name__}: {_first_line(error)}", None, None))
            raise
        bugs, problems, values = zip(*self.gather((None, problem, value)), strict=True)
        for rank, bug in enumerate(bugs):
            if bug is not None:
                raise RuntimeError(f"setting up the all-reduce failed on rank {rank} with {bug}")
        for rank, problem in enumerate(problems):
            if problem is not None:
                everywhere = problems.count(problem) == self.size
                raise SetupFailedError(problem if everywhere else f"on rank {rank}, {problem}")
        return list(values)

    def run_or_raise[T](self, step: Callable[[], T]) -> T:
        """Runs `step` on every rank and returns this rank's result, which need not pickle."""
        results: list[T] = []
        self.all_gather_or_raise(lambda: results.append(step()))
        return results[0]


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


class GlooGroup(BootstrapGroup):
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.process_group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)

    def gather[T](self, value: T) -> list[T]:
        # `all_gather_object` takes two collectives, and start-up is mostly gathers. This takes one
        # unless some rank's value is large.
        content = pickle.dumps(value)
        message = _LENGTH.pack(_LENGTH.size + len(content)) + content
        messages = self._exchange(message, _USUAL_BYTES)
        longest = max(_LENGTH.unpack_from(received)[0] for received in messages)
        if longest > _USUAL_BYTES:
            messages = self._exchange(message, longest)
        return [pickle.loads(received[_LENGTH.size :]) for received in messages]

    def _exchange(self, message: bytes, num_bytes: int) -> list[bytes]:
        own = torch.frombuffer(bytearray(message[:num_bytes].ljust(num_bytes)), dtype=torch.uint8)
        received = [torch.empty_like(own) for _ in range(self.size)]
        try:
            dist.all_gather(received, own, group=self.process_group)
        except RuntimeError as error:
            raise Ds4Error(
                f"rank {self.rank} lost a peer while setting up the all-reduce; see the peers' logs"
            ) from error
        return [tensor.numpy().tobytes() for tensor in received]

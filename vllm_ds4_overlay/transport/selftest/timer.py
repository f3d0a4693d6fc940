"""Times all-reduces against each other, for the route table and for the benchmark."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from statistics import median

import numpy as np
import torch

from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.base.units import ceil_div, round_up
from vllm_ds4_overlay.transport.communicator import Communicator
from vllm_ds4_overlay.transport.selftest import WrongSumError
from vllm_ds4_overlay.transport.selftest.patterns import narrow

Candidate = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Takes a bf16 input and a tensor that it may use for its output, and returns the sum."""
Capturing = Callable[[], AbstractContextManager[object]]
"""Gives the context in which a candidate must be recorded. Every rank enters and leaves it."""

_FIRST_CALL_SECONDS = 180.0  # NCCL connects during its first call.
_SAMPLE_SECONDS = 30.0  # A sample takes milliseconds, or a few time slices for each call.


def route_candidates(comm: Communicator, num_bytes: int) -> dict[str, Candidate]:
    routes = comm.routes_for(round_up(num_bytes, 2))
    return {str(route): partial(comm.reduce, route) for route in routes}


def allocating(reduce: Callable[[torch.Tensor], torch.Tensor]) -> Candidate:
    return lambda tensor, _out: reduce(tensor)


class AllReduceTimer:
    """Checks and times candidates at one size, in bf16. Every method is collective."""

    def __init__(self, comm: Communicator, num_bytes: int) -> None:
        self._group, self._backend, self._health = comm.group, comm.backend, comm.health
        # Small integers, whose sum is exact in any order and at any precision.
        ramp = np.arange(251, dtype=np.float32)
        terms = [(ramp + 3 * rank) % 7 + 1 for rank in range(comm.group.size)]
        own, self._expected = (
            np.resize(narrow(values, torch.bfloat16), ceil_div(num_bytes, 2)).view(np.int16)
            for values in (terms[comm.group.rank], np.sum(terms, axis=0))
        )
        self._input = self._upload(own)

    def verify(self, name: str, candidate: Candidate) -> None:
        """Checks one eager call, with a time limit. A candidate must pass before it is timed."""
        out = self._upload(np.zeros_like(self._expected))

        def call() -> None:
            result = candidate(self._input, out)
            if not self._backend.drain(_FIRST_CALL_SECONDS):
                raise Ds4Error(f"{name} did not finish within {_FIRST_CALL_SECONDS:g} s")
            self._compare(name, result)

        self._group.run_or_raise(call)

    def _compare(self, name: str, result: torch.Tensor) -> None:
        if not np.array_equal(result.view(torch.int16).cpu().numpy(), self._expected):
            raise WrongSumError(f"{name} gave a wrong sum")

    def run(
        self,
        candidates: Mapping[str, Candidate],
        calls: int,
        samples: int,
        capturing: Capturing = nullcontext,
    ) -> dict[str, float]:
        """Returns seconds per call: the slowest rank's median of `samples` runs of `calls` calls.

        On a GPU the calls are one graph, as in decoding. Candidates alternate, so that a change
        in the machine's load falls on all alike.
        """
        group, backend = self._group, self._backend
        out = group.run_or_raise(lambda: torch.empty_like(self._input))

        def repeat(candidate: Candidate) -> None:
            for _ in range(calls):
                candidate(self._input, out)

        def record() -> dict[str, Callable[[], object]]:
            with capturing():
                return {name: backend.record(partial(repeat, c)) for name, c in candidates.items()}

        replays = group.run_or_raise(record)

        def sample() -> dict[str, float]:
            times: dict[str, list[float]] = {name: [] for name in replays}
            for _ in range(samples):
                for name, replay in replays.items():
                    replay()  # Brings the ranks into step.
                    times[name].append(backend.seconds(replay, _SAMPLE_SECONDS) / calls)
            self._health.check()  # A failed kernel returns at once, and would look fast.
            return {name: median(seconds) for name, seconds in times.items()}

        by_rank = group.all_gather_or_raise(sample)
        return {name: max(times[name] for times in by_rank) for name in candidates}

    def _upload(self, bits: np.ndarray) -> torch.Tensor:
        def upload() -> torch.Tensor:
            host = torch.empty(len(bits), dtype=torch.int16, device="cpu")  # torch aligns it.
            host.numpy()[:] = bits
            return host.to(self._backend.device).view(torch.bfloat16)

        return self._group.run_or_raise(upload)

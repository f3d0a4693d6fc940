"""Runs batches of calls and checks every output bit. The self-test and the soak use it."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from vllm_ds4_overlay.base.units import round_up
from vllm_ds4_overlay.transport.abi import PACK_BYTES, RECEIVER_BUFFERS
from vllm_ds4_overlay.transport.communicator import FORMAT_OF, Communicator
from vllm_ds4_overlay.transport.routes import Placement, Route, routes_over
from vllm_ds4_overlay.transport.selftest import WrongSumError, patterns

_UNTOUCHED = 0x5A
_DRAIN_SECONDS = 3600.0  # The kernels' own deadline comes first.


class CheckCase(NamedTuple):
    route: Route
    dtype: torch.dtype
    numel: int
    single_source: bool = False
    repeats: bool = False  # It has the same data as the other such cases of its batch.
    on_side_stream: bool = False
    channel: int | None = None

    @property
    def num_bytes(self) -> int:
        return self.numel * self.dtype.itemsize


class CheckBatch:
    """Calls with fixed buffers, so that `launch` can be captured. `run` is collective."""

    def __init__(self, comm: Communicator, cases: list[CheckCase]) -> None:
        self._comm, self.cases = comm, cases
        # At least a pack lies between two tensors, to show a write past the end.
        sizes = (round_up(case.num_bytes, PACK_BYTES) + PACK_BYTES for case in cases)
        *self._starts, total = accumulate(sizes, initial=0)
        self._inputs, self._outputs = (
            torch.empty(total, dtype=torch.uint8, device=comm.backend.device) for _ in range(2)
        )
        self._tensors = [
            [
                buffer[start : start + case.num_bytes].view(case.dtype)
                for buffer in (self._inputs, self._outputs)
            ]
            for case, start in zip(cases, self._starts, strict=True)
        ]

    def launch(self) -> None:
        for case, (tensor, out) in zip(self.cases, self._tensors, strict=True):
            with self._comm.backend.side_stream() if case.on_side_stream else nullcontext():
                self._comm.reduce(case.route, tensor, out, case.channel)

    def run(self, seed: int, launch: Callable[[], object]) -> None:
        seed *= len(self.cases)  # Each case adds its index.
        # Ranks that share a GPU must not allocate or load code while a peer's kernel waits for
        # theirs. So all of that ends at a barrier, and only launches follow it.
        self._comm.group.run_or_raise(lambda: self._load(seed))
        # A rank that gives up first can only trace the cause once the others have given up too.
        self._comm.group.run_or_raise(lambda: (launch(), self._comm.backend.drain(_DRAIN_SECONDS)))
        self._comm.group.run_or_raise(lambda: self._verify(seed))

    def _load(self, seed: int) -> None:
        group = self._comm.group
        untouched = np.full(len(self._inputs), _UNTOUCHED, np.uint8)
        inputs, self._expected = untouched.copy(), untouched.copy()
        for index, (case, start) in enumerate(zip(self.cases, self._starts, strict=True)):
            make = patterns.single_source_terms if case.single_source else patterns.mixed_terms
            terms = make(case.dtype, case.numel, group.size, seed + index * (not case.repeats))
            span = slice(start, start + case.num_bytes)
            total = patterns.exact_sum(terms, case.dtype)
            inputs[span] = np.resize(terms[group.rank], case.numel).view(np.uint8)
            self._expected[span] = np.resize(total, case.numel).view(np.uint8)
        _upload(inputs, self._inputs)
        _upload(untouched, self._outputs)
        self._comm.backend.drain(_DRAIN_SECONDS)

    def _verify(self, seed: int) -> None:
        self._comm.health.check()
        wrong = np.flatnonzero(self._outputs.cpu().numpy() != self._expected)
        if not len(wrong):
            return
        index = int(np.searchsorted(self._starts, wrong[0], side="right")) - 1
        case = self.cases[index]
        element = (wrong[0] - self._starts[index]) // case.dtype.itemsize
        message = f"{case.route} gave a wrong sum at element {element} of {case.numel} {case.dtype}"
        if case.single_source:
            sender = patterns.source_of(element, self._comm.group.size, seed + index)
            message += f", which came from rank {sender}"
        raise WrongSumError(message)


def self_test(comm: Communicator, placement: Placement) -> None:
    """Checks every directed pair, buffer, channel, dtype and schedule, launched and replayed."""
    routes = routes_over([placement])
    cases = []
    for channel in range(comm.num_channels):
        case = partial(CheckCase, channel=channel)
        # Thirteen calls, so that each round starts one buffer further on, of two or of three.
        full = partial(case, dtype=torch.float32, single_source=True)
        cases += [full(route, numel=comm.largest_call(route) // 4) for route in routes]
        cases += [case(route, dtype, 2051) for route in routes for dtype in FORMAT_OF]
        cases += [case(routes[-1], torch.bfloat16, 2051, repeats=True)] * 4
        cases.append(case(routes[-1], torch.float16, 1))
    batch = comm.group.run_or_raise(lambda: CheckBatch(comm, cases))
    batch.run(0, batch.launch)
    replay = comm.group.run_or_raise(lambda: comm.backend.record(batch.launch))
    for seed in range(1, RECEIVER_BUFFERS):
        batch.run(seed, replay)


def _upload(array: np.ndarray, tensor: torch.Tensor) -> None:
    if tensor.is_cuda:
        tensor.copy_(torch.from_numpy(array))
    else:
        tensor.numpy()[:] = array  # torch would start a pool of spinning threads for this.

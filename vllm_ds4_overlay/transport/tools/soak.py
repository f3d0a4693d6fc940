"""Makes thousands of calls in every placement, with fresh data for each and every bit checked."""

import random
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from vllm_ds4_overlay.base.units import KIB
from vllm_ds4_overlay.transport.bootstrap import BootstrapGroup, SetupFailedError
from vllm_ds4_overlay.transport.communicator import FORMAT_OF, Communicator
from vllm_ds4_overlay.transport.routes import Placement, Route
from vllm_ds4_overlay.transport.selftest.batch import CheckBatch, CheckCase
from vllm_ds4_overlay.transport.settings import AllReduceSettings
from vllm_ds4_overlay.transport.startup import connect
from vllm_ds4_overlay.transport.tools.launcher import run_ranks
from vllm_ds4_overlay.transport.tools.report import Run, machine_of

# One round; 16 make 3,072 eager launches, 4,352 in graphs and 512 on two streams.
# The graphs' lengths are odd, so that a replay seldom meets the same buffers again.
_EAGER_BATCHES = (64, 64, 64)
_GRAPHS = (87, 1, 17, 31)  # Each is replayed twice.
_TWO_STREAM_BATCH = 32


def soak(world: int, on: str, settings: AllReduceSettings, timeout: float, **options: Any) -> Run:
    """Runs the soak and returns its report. It passes if some placement ran and none failed."""
    job = partial(soak_rank, settings=settings, **options)
    report = run_ranks(job, world, on, timeout)[0]
    verdicts = {result["verdict"] for result in report["placements"].values()}
    return {"passed": verdicts - {"skipped"} == {"passed"}, "seed": options["seed"], **report}


def soak_rank(
    group: BootstrapGroup, device: torch.device, settings: AllReduceSettings, rounds: int, seed: int
) -> Run:
    results = {}
    for placement in settings.placements:
        if group.rank == 0:
            print(f"soaking {placement} on {group.size} ranks", file=sys.stderr, flush=True)
        # A communicator each, so that one placement's failure cannot fail the next.
        only = replace(settings, placements=(placement,))
        comm = connect(group, device, only, 1 if settings.single_channel else 2)
        results[placement] = _verdict(comm, placement, rounds, seed)
        comm.close()
    return {**machine_of(comm.devices), "placements": results}


def _verdict(comm: Communicator, placement: Placement, rounds: int, seed: int) -> Run:
    if placement in comm.unavailable:
        return {"verdict": "skipped", "reason": comm.unavailable[placement]}
    if placement in comm.broken:
        return {"verdict": "failed", "reason": f"self-test: {comm.broken[placement]}"}
    try:
        return {"verdict": "passed", "launches": _run(comm, placement, rounds, seed)}
    except SetupFailedError as error:
        return {"verdict": "failed", "reason": str(error)}


def _run(comm: Communicator, placement: Placement, rounds: int, seed: int) -> dict[str, int]:
    chance = random.Random(seed)  # The same on every rank.

    def new_batch(calls: int, two_streams: bool = False) -> CheckBatch:
        cases = [
            _draw(chance, comm, placement, two_streams and index % 2 == 1) for index in range(calls)
        ]
        return comm.group.run_or_raise(lambda: CheckBatch(comm, cases))

    def graph(calls: int) -> tuple[CheckBatch, Callable[[], object]]:
        recorded = new_batch(calls)
        return recorded, comm.group.run_or_raise(lambda: comm.backend.record(recorded.launch))

    graph(3)  # Captured and never replayed: that must leave no trace.
    graphs = [graph(calls) for calls in _GRAPHS]
    launches: Counter[str] = Counter()
    for _ in range(rounds):
        eager = [("eager", new_batch(calls)) for calls in _EAGER_BATCHES]
        eager.append(("two_streams", new_batch(_TWO_STREAM_BATCH, two_streams=True)))
        batches: list[tuple[str, CheckBatch, Callable[[], object]]] = [
            *((kind, batch, batch.launch) for kind, batch in eager),
            *(("graph", batch, replay) for batch, replay in 2 * graphs),
        ]
        chance.shuffle(batches)
        for kind, batch, launch in batches:
            batch.run(chance.getrandbits(32), launch)
            launches[kind] += len(batch.cases)
    return dict(sorted(launches.items()))


def _draw(chance: random.Random, comm: Communicator, placement: Placement, side: bool) -> CheckCase:
    """Draws a call: mostly of any length at any scale, some decode-sized, a few the largest."""
    route, dtype = Route(placement, chance.random() < 0.5), chance.choice(list(FORMAT_OF))
    largest = comm.largest_call(route)
    (num_bytes,) = chance.choices(
        [int(2 ** chance.uniform(1, 17)), 8 * KIB * chance.randint(1, 8), largest], [80, 19, 1]
    )
    numel = max(1, min(num_bytes, largest) // dtype.itemsize)
    return CheckCase(route, dtype, numel, repeats=chance.random() < 0.3, on_side_stream=side)

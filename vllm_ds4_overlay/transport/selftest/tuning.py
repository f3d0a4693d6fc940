"""Makes the route table for this machine: timed once, then read from the cache."""

import json
import os
from contextlib import suppress

from vllm_ds4_overlay.base.cache import cache_path, digest
from vllm_ds4_overlay.base.files import write_whole
from vllm_ds4_overlay.transport.communicator import Communicator
from vllm_ds4_overlay.transport.compiler import sources
from vllm_ds4_overlay.transport.routes import FALLBACK, RouteTable, routes_over
from vllm_ds4_overlay.transport.selftest.timer import (
    AllReduceTimer,
    Candidate,
    Capturing,
    route_candidates,
)
from vllm_ds4_overlay.transport.settings import AllReduceSettings

_SAMPLES = 3


def tune(
    comm: Communicator,
    settings: AllReduceSettings,
    sizes: list[int],
    fallback: Candidate,
    fallback_name: str,
    capturing: Capturing,
) -> tuple[RouteTable, str]:
    """Returns the table, the same on every rank, and a few words on where it came from.

    The fallback must have passed `AllReduceTimer.verify` at every size.
    """
    group, forced = comm.group, settings.sizes_by_hand
    candidates = {size: route_candidates(comm, size) for size in sizes}
    names = {size: [*candidates[size], *([] if forced else [FALLBACK])] for size in sizes}
    # Calls per sample. One gloo call takes milliseconds when ranks outnumber cores.
    calls, fallback_calls = (20, 20) if comm.backend.device.type == "cuda" else (6, 1)

    nccl_settings = sorted(item for item in os.environ.items() if item[0].startswith("NCCL_"))
    key = digest(sources(), comm.devices, nccl_settings, fallback_name, names)
    path = cache_path(f"routes-{key}.json")
    cached = None
    if group.rank == 0 and not settings.retune:
        with suppress(OSError, ValueError, KeyError, TypeError):
            saved = json.loads(path.read_text())
            cached = {n: {name: float(saved[str(n)][name]) for name in names[n]} for n in sizes}
    timings, origin = group.gather(cached)[0], "cached timings"
    if timings is None:
        timings, origin = {}, "timed now"
        for size in sizes:
            timer = AllReduceTimer(comm, size)
            timings[size] = timer.run(candidates[size], calls, _SAMPLES)
            if not forced:
                timings[size] |= timer.run(
                    {FALLBACK: fallback}, fallback_calls, _SAMPLES, capturing
                )
        if group.rank == 0:
            with suppress(OSError):
                write_whole(path, json.dumps(timings, indent=1).encode())
    table = RouteTable.from_timings(timings, routes_over(comm.placements), forced=forced)
    return table, f"sizes set by hand, {origin}" if forced else origin

"""Times every route beside the stock all-reduce and other projects', in one run."""

import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from vllm_ds4_overlay.base.files import write_whole
from vllm_ds4_overlay.base.units import format_bytes
from vllm_ds4_overlay.transport.all_reduce import AllReduce, StockAllReduce, stock_name
from vllm_ds4_overlay.transport.bootstrap import BootstrapGroup, GlooGroup, SetupFailedError
from vllm_ds4_overlay.transport.selftest.timer import (
    AllReduceTimer,
    Candidate,
    allocating,
    route_candidates,
)
from vllm_ds4_overlay.transport.settings import AllReduceSettings
from vllm_ds4_overlay.transport.startup import connect
from vllm_ds4_overlay.transport.tools.baselines import flashinfer_variants, nccl_on_one_gpu
from vllm_ds4_overlay.transport.tools.launcher import ThreadGroup, run_ranks
from vllm_ds4_overlay.transport.tools.report import Run, machine_of


def bench(
    world: int,
    on: str,
    settings: AllReduceSettings,
    timeout: float,
    keep: Callable[[Run], None],
    **options: Any,
) -> None:
    """Gives `keep` the report of the sizes that were timed, also if a later size fails.

    `options` are those of `_bench_rank`.
    """
    load = os.getloadavg()[0]
    with tempfile.TemporaryDirectory(prefix="vllm-ds4-") as folder:
        report = Path(folder, "report.json")
        job = partial(_bench_rank, settings=settings, report=report, **options)
        try:
            run_ranks(job, world, on, timeout)
        finally:
            if report.exists():
                keep({"load_average": round(load, 2), **json.loads(report.read_bytes())})


def _bench_rank(
    group: BootstrapGroup,
    device: torch.device,
    settings: AllReduceSettings,
    report: Path,  # Rank 0 writes it again after each size.
    sizes: list[int],
    calls: int,
    samples: int,
    rivals: bool,  # Whether to time other projects. The report's format fixes this name.
) -> None:
    comm = connect(group, device, settings, num_channels=1)
    comm.health.set_timeout(settings.timeout)
    candidates: dict[str, Candidate] = {}
    notes, baseline = comm.notes(), stock_name(device)
    cleanup = ExitStack()  # Not run after an error, when it could wait for a stuck kernel.
    cleanup.callback(comm.close)

    @contextmanager
    def optional(name: str) -> Iterator[None]:
        try:
            yield
        except SetupFailedError as error:
            if not comm.backend.drain(0):  # Everything behind a stuck kernel would wait too.
                raise
            notes.append(f"no {name}: {error}")

    # torch.distributed needs a process for each rank, and its NCCL a GPU for each.
    own_gpus = len({gpu.identity for gpu in comm.devices}) == group.size
    if isinstance(group, GlooGroup) and (device.type == "cpu" or own_gpus):
        stock = StockAllReduce(group.process_group, device)
        cleanup.callback(stock.close)
        public = AllReduce(group.process_group, device, settings=settings, fallback=stock)
        cleanup.callback(cleanup.enter_context(public).check)
        notes.append(public.describe())
        candidates |= {"AllReduce": allocating(public.all_reduce), baseline: allocating(stock)}
    flashinfer = None
    if rivals and device.type == "cuda":
        with optional("FlashInfer"):
            flashinfer = flashinfer_variants(comm, max(sizes), cleanup)
        if isinstance(group, ThreadGroup):
            with optional("NCCL"):
                candidates["NCCL"] = nccl_on_one_gpu(comm)
    rows: list[Run] = []
    run = {**machine_of(comm.devices), "baseline": baseline, "notes": notes, "sizes": rows}
    for size in sizes:
        if group.rank == 0:
            print(f"timing {format_bytes(size)} on {group.size} ranks", file=sys.stderr)
        timer = AllReduceTimer(comm, size)
        timed = route_candidates(comm, size) | candidates
        for name, candidate in timed.items():
            timer.verify(name, candidate)
        # FlashInfer is timed at its best, among the configurations that give the right sum.
        variants = flashinfer(size) if flashinfer else {}
        for name, variant in list(variants.items()):
            with optional(name):
                timer.verify(name, variants.pop(name))
                variants[name] = variant
        if seconds := timer.run(variants, calls=20, samples=3):
            timed["FlashInfer"] = variants[min(seconds, key=seconds.__getitem__)]
        times = {name: round(s * 1e6, 2) for name, s in timer.run(timed, calls, samples).items()}
        rows.append({"bytes": size, "microseconds": times})
        if group.rank == 0:
            write_whole(report, json.dumps(run).encode())
            print(*(f"  {name}: {time} us" for name, time in times.items()), file=sys.stderr)
    cleanup.close()

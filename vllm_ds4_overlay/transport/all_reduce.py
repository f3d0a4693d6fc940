"""`AllReduce`, which sends each tensor to the kernel or to the fallback, and the P2P checks."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Self

import torch
import torch.distributed as dist

from vllm_ds4_overlay.base.errors import BadInputError
from vllm_ds4_overlay.base.log import logger
from vllm_ds4_overlay.base.units import KIB
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.hardware.p2p import NCCL_WITHOUT_P2P, P2P_CURE
from vllm_ds4_overlay.transport.abi import PACK_BYTES
from vllm_ds4_overlay.transport.bootstrap import BootstrapGroup, GlooGroup, SetupFailedError
from vllm_ds4_overlay.transport.communicator import FORMAT_OF, Communicator
from vllm_ds4_overlay.transport.health import AllReduceError
from vllm_ds4_overlay.transport.routes import RouteTable, sizes_to_time
from vllm_ds4_overlay.transport.selftest.timer import AllReduceTimer, Capturing, allocating
from vllm_ds4_overlay.transport.selftest.tuning import tune
from vllm_ds4_overlay.transport.settings import AllReduceSettings
from vllm_ds4_overlay.transport.startup import agree_on_p2p, connect


def stock_name(device: torch.device) -> str:
    return "NCCL" if device.type == "cuda" else "gloo"


class StockAllReduce:
    """The default fallback: gloo's sum, or NCCL's on GPUs. The constructor is collective."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._group: Any = group
        self._owns_group = device.type == "cuda"
        if self._owns_group:
            ranks = dist.get_process_group_ranks(group)
            self._group = dist.new_group(ranks, backend="nccl", use_local_synchronization=True)

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        out = tensor.detach().clone(memory_format=torch.contiguous_format)
        dist.all_reduce(out, group=self._group)
        return out

    def close(self) -> None:
        if self._owns_group:
            dist.destroy_process_group(self._group)


class AllReduce:
    """Sums a tensor over the ranks of a gloo `group`, by the route that is fastest for its size.

    The constructor is collective. If any rank's host cannot run the kernel, all use `fallback`:
    `is_degraded` is then true, and `describe` says why. Any other exception stops every rank.
    `fallback` returns a new tensor; it is NCCL or gloo by default. It is timed in a CUDA graph,
    which is recorded inside `capturing()`.
    `on_failure` is called once, from a background thread, when this rank's status is set.
    `p2p_fault` says why P2P failed its self-test, if it did.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        device: torch.device | str,
        *,
        settings: AllReduceSettings | None = None,
        fallback: Callable[[torch.Tensor], torch.Tensor] | None = None,
        capturing: Capturing = nullcontext,
        on_failure: Callable[[AllReduceError], None] | None = None,
    ) -> None:
        self._comm: Communicator | None = None
        self._table = RouteTable()
        self._notes: list[str] = []
        self._closed = False
        self._fallback_calls = 0
        self.is_degraded = False
        self.p2p_fault: str | None = None
        self._stock: StockAllReduce | None = None
        with _setting_up(group, device, settings) as arguments:
            self._group, self._device, self._settings = arguments
            comm = self._connect()
            if fallback is None:  # After the self-test, which may have turned NCCL's P2P off.
                fallback = self._stock = StockAllReduce(group, self._device)
            self._fallback = fallback
            if comm:
                self._choose_routes(comm, capturing)
        if self._comm:
            self._comm.health.set_timeout(self._settings.startup_timeout)
            self._comm.health.on_failure = on_failure

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the sum as a new tensor. On a GPU it is only queued: `check` before using it."""
        if self._closed or (self._comm and self._comm.health.has_failed):
            self.check()
        # Only what is equal on all ranks may choose the route. Layout is not, so it is copied away.
        route = self._table.route(tensor.nbytes) if tensor.dtype in FORMAT_OF else None
        if route is None or self._comm is None:
            self._fallback_calls += 1
            return self._fallback(tensor)
        if tensor.device != self._device:
            raise BadInputError(f"this all-reduce is for {self._device}, not for {tensor.device}")
        if not tensor.is_contiguous() or tensor.data_ptr() % PACK_BYTES:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        out = self._comm.reduce(route, tensor, torch.empty_like(tensor))
        self._comm.health.check()
        return out

    def check(self) -> None:
        """Raises `AllReduceError` if a call has failed on any rank, or after `close`.

        It reads a word of host memory for each rank and is safe from any thread. It does not wait
        for the GPU, so it speaks only for results that the host has already waited for.
        """
        if self._comm:
            self._comm.health.check_every_rank()
        if self._closed:
            raise AllReduceError("this all-reduce has been closed")

    def serving(self) -> None:
        """Changes from the start-up deadline to the serving one, also in captured graphs."""
        if self._comm:
            self._comm.health.set_timeout(self._settings.timeout)

    def calls(self) -> dict[str, int]:
        """Counts the kernel's calls on the device, and the fallback's as Python makes them.

        Start-up's own calls count too, so compare two readings.
        """
        kernel = self._comm.finished_calls() if self._comm else 0
        return {"kernel": kernel, "fallback": self._fallback_calls}

    def describe(self) -> str:
        routes = self._table.describe(stock_name(self._device))
        return f"all-reduce on {self._group.size} ranks: {routes} ({'; '.join(self._notes)})"

    def close(self) -> None:
        """Waits for this rank's queued calls, and at most a few seconds for any peer."""
        if self._closed:
            return
        self._closed = True
        if self._comm:
            self._comm.close()
        # After a failure NCCL would wait, while shutting down, for the peer that is not there.
        if self._stock and not (self._comm and self._comm.health.has_failed):
            self._stock.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _connect(self) -> Communicator | None:
        settings, on_gpu = self._settings, self._device.type == "cuda"
        if not on_gpu and "host" in settings.placements:  # All of a CPU's memory is host memory.
            settings = replace(settings, placements=("host",))
        try:
            if settings.max_bytes == 0:
                raise SetupFailedError(f"{Variable.ALLREDUCE_MAX_SIZE} is 0")
            num_channels = 2 if on_gpu and not settings.single_channel else 1
            comm = connect(self._group, self._device, settings, num_channels)
        except SetupFailedError as error:
            self._notes.append(str(error))
            self.is_degraded = settings.max_bytes > 0 and self._group.size > 1
            if on_gpu:  # The fallback keeps to the rule too.
                agree_on_p2p(self._group, self._device, settings)
            return None
        self._notes += comm.notes()
        self.p2p_fault = _disable_nccl_p2p_if_broken(comm)
        if self.p2p_fault:  # A link that fails one way is not trusted the other way.
            comm.keep_only({"host"})
        self.is_degraded = not comm.placements
        return comm

    def _choose_routes(self, comm: Communicator, capturing: Capturing) -> None:
        name = stock_name(self._device)
        fallback = allocating(self._fallback)
        cure = f"; if P2P is broken here, {P2P_CURE}" if name == "NCCL" else ""
        # NCCL changes its protocol with the size, and connects on first use, outside any capture.
        largest = self._settings.max_bytes_on(self._device.type)
        sizes = sizes_to_time(self._settings.min_size or 1, largest)
        try:
            for size in (*sizes, max(64 * KIB, 4 * sizes[-1])):
                AllReduceTimer(comm, size).verify(name, fallback)
        except SetupFailedError as error:
            # Not closed: that would wait for a stream which may never finish.
            raise AllReduceError(f"the stock all-reduce does not work: {error}{cure}") from None
        try:
            if comm.placements:
                label = getattr(self._fallback, "__qualname__", type(self._fallback).__name__)
                self._table, origin = tune(
                    comm, self._settings, sizes, fallback, f"{name} {label}", capturing
                )
                self._notes.insert(0, origin)
        except SetupFailedError as error:
            if not all(self._group.gather(comm.backend.drain(self._settings.selftest_timeout))):
                raise AllReduceError(f"the all-reduce hung while timed: {error}{cure}") from None
            self._notes.append(f"timing failed: {error}")
            self.is_degraded = True
        if self._table.placements:
            comm.keep_only(self._table.placements)
            self._comm = comm
        else:
            comm.close()


def disable_forbidden_p2p(group: dist.ProcessGroup, device: torch.device | str) -> str:
    """Turns NCCL's P2P off if the P2P rule objects on any rank, and returns why. Collective."""
    with _setting_up(group, device, None) as arguments:
        return agree_on_p2p(*arguments)


def disable_broken_p2p(
    group: dist.ProcessGroup, device: torch.device | str, settings: AllReduceSettings | None = None
) -> str | None:
    """Self-tests P2P, and if it fails sets `NCCL_P2P_DISABLE=1` and returns why. Collective.

    `AllReduce` does the same, but too late for a NCCL communicator that already exists.
    """
    if torch.device(device).type != "cuda":
        return None
    with _setting_up(group, device, settings) as (bootstrap, gpu, chosen):
        try:
            comm = connect(bootstrap, gpu, replace(chosen, placements=("push", "pull")), 1)
        except SetupFailedError as error:
            if bootstrap.rank == 0 and bootstrap.size > 1:
                logger.warning("DS4 peer-to-peer was not tested: %s", error)
            return None
        comm.close()
    return _disable_nccl_p2p_if_broken(comm)


def _disable_nccl_p2p_if_broken(comm: Communicator) -> str | None:
    """Returns the fault, if any. NCCL trusts the driver, and would hang or sum zeros on it."""
    fault = comm.broken.get("push") or comm.broken.get("pull")
    if fault:
        os.environ.update(NCCL_WITHOUT_P2P)
    return fault


@contextmanager
def _setting_up(
    group: dist.ProcessGroup, device: torch.device | str, settings: AllReduceSettings | None
) -> Iterator[tuple[BootstrapGroup, torch.device, AllReduceSettings]]:
    """Resolves the public arguments and makes the device current. Bad settings stop all ranks."""
    if "gloo" not in (backend := dist.get_backend(group)):
        raise BadInputError(f"the all-reduce sets itself up over a gloo group, not a {backend} one")
    bootstrap, device = GlooGroup(group), torch.device(device)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    elif device.type == "cpu":
        device = torch.device("cpu")
    current = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with torch.inference_mode(False), current:  # gloo's threads write to the gathered tensors.
        try:
            chosen = bootstrap.run_or_raise(lambda: settings or AllReduceSettings.from_env())
        except SetupFailedError as error:
            raise BadInputError(str(error)) from None
        yield bootstrap, device, chosen

"""Sets up a communicator in which every open placement has passed the self-test."""

import os

import torch

from vllm_ds4_overlay.base.cache import digest
from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.base.units import KIB, round_up
from vllm_ds4_overlay.base.variables import Variable
from vllm_ds4_overlay.hardware.p2p import NCCL_WITHOUT_P2P, p2p_objection
from vllm_ds4_overlay.transport.abi import MAX_WORLD
from vllm_ds4_overlay.transport.backend import DeviceBackend
from vllm_ds4_overlay.transport.bootstrap import BootstrapGroup, SetupFailedError
from vllm_ds4_overlay.transport.communicator import Communicator
from vllm_ds4_overlay.transport.compiler import sources
from vllm_ds4_overlay.transport.cpu_backend import CpuBackend
from vllm_ds4_overlay.transport.routes import PLACEMENTS
from vllm_ds4_overlay.transport.segment import host_identity
from vllm_ds4_overlay.transport.selftest.batch import self_test
from vllm_ds4_overlay.transport.settings import AllReduceSettings, variable_of

_SELF_TEST_BYTES = 16 * KIB  # The self-test needs room for every pair.


def connect(
    group: BootstrapGroup, device: torch.device, settings: AllReduceSettings, num_channels: int
) -> Communicator:
    """Opens and self-tests each placement. Raises `SetupFailedError` on every rank or on none.

    It is left with the self-test's short deadline, which suits ranks that are in step.
    """
    _require_equal_ranks(group, device, settings)
    backend = group.run_or_raise(lambda: backend_for(device))
    max_bytes = max(round_up(settings.max_bytes_on(device.type), 2), _SELF_TEST_BYTES)
    comm = Communicator(group, backend, max_bytes, num_channels)
    comm.health.set_timeout(settings.selftest_timeout)
    objection = agree_on_p2p(group, device, settings) if device.type == "cuda" else ""
    for placement in (placement for placement in PLACEMENTS if placement in settings.placements):
        if objection and placement != "host":
            comm.unavailable[placement] = objection
            continue
        reasons = comm.unavailable
        try:
            comm.open(placement)
            reasons = comm.broken
            self_test(comm, placement)
        except SetupFailedError as error:
            reasons[placement] = str(error)
            comm.discard(placement)
    comm.health.watch()
    return comm


def agree_on_p2p(group: BootstrapGroup, device: torch.device, settings: AllReduceSettings) -> str:
    """Turns NCCL's P2P off on all ranks if any rank objects to it, and returns the reason."""
    gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    names = dict(group.gather((str(gpu.uuid), gpu.name) if gpu else ("", "")))
    chosen = "auto" if settings.p2p is None else str(int(settings.p2p))
    own = p2p_objection({**os.environ, Variable.ALLREDUCE_P2P: chosen}, list(names.values()))
    if objection := next(filter(None, group.gather(own)), ""):
        os.environ.update(NCCL_WITHOUT_P2P)
    return objection


def _require_equal_ranks(
    group: BootstrapGroup, device: torch.device, settings: AllReduceSettings
) -> None:
    if not 2 <= group.size <= MAX_WORLD:
        raise SetupFailedError(f"the kernel serves 2 to {MAX_WORLD} ranks")

    def facts() -> dict[str, object]:
        return {
            "host or container": host_identity(),
            "kind of device": device.type,
            "version of vllm-ds4-overlay": digest(sources()),
            **{str(variable_of(name)): value for name, value in vars(settings).items()},
        }

    first, *others = group.all_gather_or_raise(facts)
    for rank, theirs in enumerate(others, start=1):
        for name in first:
            if theirs.get(name) != first[name]:
                raise SetupFailedError(f"rank {rank} has a different {name} from rank 0")


def backend_for(device: torch.device) -> DeviceBackend:
    if device.type == "cpu":
        return CpuBackend()
    if device.type != "cuda":
        raise Ds4Error(f"there is no kernel for {device.type} devices")
    from vllm_ds4_overlay.transport.cuda_backend import CudaBackend

    return CudaBackend(device)

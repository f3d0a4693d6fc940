"""Other projects' all-reduces, taken from the installed packages, for the benchmark only."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.base.units import round_up
from vllm_ds4_overlay.transport.bootstrap import SetupFailedError
from vllm_ds4_overlay.transport.communicator import Communicator
from vllm_ds4_overlay.transport.peer_buffers import PeerBuffers
from vllm_ds4_overlay.transport.selftest.timer import Candidate

# FlashInfer's kernels have no deadline, so on a shared GPU their grids must all fit at once.
_FLASHINFER_BLOCKS = (1, 4, 16)
_FLASHINFER_THREADS = (128, 512)


@contextmanager
def _other_project() -> Iterator[None]:
    """Goes round another project's calls. It may be missing, or may not build or start here."""
    try:
        yield
    except (ImportError, OSError, RuntimeError) as error:
        raise Ds4Error(f"{type(error).__name__}: {error}") from error


def nccl_on_one_gpu(comm: Communicator) -> Candidate:
    """Sets up NCCL for ranks that are threads. It needs CuPy and NCCL 2.30 or newer."""
    group, device = comm.group, comm.backend.device

    def create() -> Any:
        with _other_project():
            from cupy.cuda import nccl
        if not nccl.available:
            raise Ds4Error("CuPy finds no NCCL library")
        if group.rank:
            return None
        # NCCL's blocks take an SM each and wait for their peers' blocks. Large calls use up to 64
        # for each rank, and hang unless all ranks' blocks fit on the GPU at once.
        sms = torch.cuda.get_device_properties(device).multi_processor_count
        blocks = max(1, sms // (2 * group.size))
        os.environ.update(NCCL_MULTI_RANK_GPU_ENABLE="1", NCCL_MAX_CTAS=str(blocks))
        with _other_project():
            return nccl, nccl.NcclCommunicator.initAll([device.index] * group.size)

    nccl, communicators = group.all_gather_or_raise(create)[0]

    def reduce(tensor: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        what = (tensor.numel(), nccl.NCCL_BFLOAT16, nccl.NCCL_SUM)
        stream = torch.cuda.current_stream(device).cuda_stream
        communicators[group.rank].allReduce(tensor.data_ptr(), out.data_ptr(), *what, stream)
        return out

    return reduce


def flashinfer_variants(
    comm: Communicator, max_bytes: int, cleanup: ExitStack
) -> Callable[[int], dict[str, Candidate]]:
    """Sets up FlashInfer's PCIe IPC kernel. The result lists its configurations for a size."""
    group, backend = comm.group, comm.backend
    if group.size not in (2, 4, 8):
        raise SetupFailedError("its PCIe kernel serves 2, 4 or 8 ranks")
    if "push" not in comm.placements:
        raise SetupFailedError("it needs the push placement to have passed its self-test")

    @_other_project()
    def build() -> Any:
        from flashinfer.comm import pcie_ipc_ar, pcie_ipc_policy, pcie_ipc_tuning

        return pcie_ipc_ar.get_pcie_ipc_comm_module(), pcie_ipc_policy, pcie_ipc_tuning

    # One rank compiles, and the others then load.
    group.all_gather_or_raise(lambda: bool(group.rank or build()))
    module, policy, tuning = group.run_or_raise(build)
    shape = (round_up(max_bytes, 16) // 2, 2, policy.MAX_BLOCKS)
    buffers = PeerBuffers(group, backend, module.workspace_size(group.size, *shape), on_host=False)
    cleanup.callback(buffers.discard)

    @_other_project()
    def bind() -> int:
        handle = module.init(
            [buffers.address(rank) for rank in range(group.size)], group.rank, *shape
        )
        torch.cuda.synchronize()  # `init` zeroes the block, and must finish before any peer's call.
        return handle

    handle = group.run_or_raise(bind)
    cleanup.callback(module.dispose, handle)

    def reduce(config: Any, tensor: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        launch = (config.blocks, config.threads, int(config.variant), False)
        with _other_project():
            module.all_reduce(handle, tensor, out, *launch)
        return out

    def variants(num_bytes: int) -> dict[str, Candidate]:
        default = policy.get_pcie_ipc_launch_config(group.size, num_bytes // 2, 2)
        if default is None:
            return {}
        tactics = tuning.candidate_tactics(
            group.size, blocks=_FLASHINFER_BLOCKS, threads=_FLASHINFER_THREADS, numel=num_bytes // 2
        )
        return {
            f"FlashInfer {c.variant.name} {c.blocks}x{c.threads}": partial(reduce, c)
            for c in (default, *map(tuning.tactic_to_config, tactics))
            if c.variant < policy.IpcVariant.COPY_ENGINE_RING  # Those are for megabytes.
        }

    return variants

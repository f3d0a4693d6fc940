"""vLLM's communicators, with the tensor-parallel all-reduce routed by size."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from vllm.config import get_current_vllm_config
from vllm.device_allocator.alloc_conf import non_expandable_allocations
from vllm.distributed import get_tp_group
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator

from vllm_ds4_overlay.base.log import logger
from vllm_ds4_overlay.hardware.p2p import P2P_CURE
from vllm_ds4_overlay.plugin.deadlines import deadline
from vllm_ds4_overlay.plugin.hooks import Hooks, apply_all
from vllm_ds4_overlay.transport import AllReduce, AllReduceError
from vllm_ds4_overlay.transport.selftest.timer import Capturing

_Base: Any = CudaCommunicator if TYPE_CHECKING else object
HOOKS = Hooks()


class _SizeRouted(_Base):
    transport: AllReduce | None = None

    def __init__(self, **group: Any) -> None:
        if group["unique_name"].partition(":")[0] != "tp":
            super().__init__(**group)
            return
        apply_all(HOOKS)
        super().__init__(**group)
        self._row = get_current_vllm_config().model_config.get_hidden_size()
        with deadline("setting up the all-reduce"):
            self.transport = self._connect()
        if fault := self.transport.p2p_fault:
            # It passed a moment ago, so NCCL has connected over it.
            raise AllReduceError(f"peer-to-peer works only at times ({fault}): {P2P_CURE}")
        if self.rank_in_group == 0:
            level = logging.WARNING if self.transport.is_degraded else logging.INFO
            logger.log(level, "DS4 %s", self.transport.describe())

    def _connect(self, capturing: Capturing = nullcontext) -> AllReduce:
        stock = self._stock_all_reduce
        return AllReduce(self.cpu_group, self.device, fallback=stock, capturing=capturing)

    def _stock_all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dim() == 1 and len(tensor) % self._row == 0:
            # Routes are timed on flat tensors, which some of vLLM's fastest kernels decline.
            return super().all_reduce(tensor.reshape(-1, self._row)).flatten()
        return super().all_reduce(tensor)

    def all_reduce(self, input_: torch.Tensor) -> torch.Tensor:
        if self.transport is None:
            return super().all_reduce(input_)
        return self.transport.all_reduce(input_)

    def destroy(self) -> None:
        if self.transport is not None:
            self.transport.close()
            self.transport = None
        super().destroy()


class RoutedCudaCommunicator(_SizeRouted, CudaCommunicator):
    """In a graph, vLLM's custom all-reduce reads its input's addresses on all ranks from a table.

    Only the end of its `capture()` fills that table, by giving the input to the peers through CUDA
    IPC. So the graphs that time it are recorded there, and their inputs are not in expandable
    segments, which IPC cannot export. The inputs are kept, since the peers never unmap them.
    """

    _is_timing = False

    def _connect(self, capturing: Capturing = nullcontext) -> AllReduce:
        self._exported: dict[int, torch.Tensor] = {}
        if self.ca_comm is None or self.ca_comm.disabled:
            return super()._connect()
        with non_expandable_allocations():
            return super()._connect(partial(self._capturing, self.ca_comm.capture))

    @contextmanager
    def _capturing(self, capture: Capturing) -> Iterator[None]:
        self._is_timing = True
        try:
            with capture():
                yield
        finally:
            self._is_timing = False

    def _stock_all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._is_timing:
            self._exported[tensor.data_ptr()] = tensor
        return super()._stock_all_reduce(tensor)


class RoutedCpuCommunicator(_SizeRouted, CpuCommunicator):
    def _stock_all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        return super()._stock_all_reduce(tensor.clone())  # vLLM's CPU one sums in place


def _transport() -> AllReduce | None:
    return getattr(get_tp_group().device_communicator, "transport", None)


class CallCounter:
    """A worker extension, through which the demo asks who carried the all-reduces."""

    def all_reduce_calls(self) -> dict[str, int] | None:
        transport = _transport()
        return transport.calls() if transport else None


@HOOKS.wrap(
    "vllm.v1.worker.worker_base:WorkerWrapperBase.execute_model",
    reason="the first real step ends the long start-up deadline; a failed rank takes no other",
    until="vLLM tells a communicator when warm-up has ended",
)
def _before_step(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    if transport := _transport():
        transport.serving()
        transport.check()
    return original(*args, **kwargs)


@HOOKS.wrap(
    "vllm.v1.worker.gpu.async_utils:AsyncOutput.get_output",
    "vllm.v1.worker.gpu.async_utils:AsyncPoolingOutput.get_output",
    reason="a graph replay runs no Python, so a failed reduction would leave as tokens",
    until="vLLM asks every communicator for faults, as it asks expert-parallel ones",
)
def _before_output(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    output = original(*args, **kwargs)  # waits for the step's kernels
    if transport := _transport():
        transport.check()
    return output

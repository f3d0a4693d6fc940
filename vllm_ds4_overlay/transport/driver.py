"""Every call that the transport makes to the CUDA driver. No torch here.

Memory comes from cuMemAlloc and not from torch, whose allocator under `expandable_segments:True`
hands out memory that CUDA IPC cannot export.
"""

import ctypes
import os
from typing import Any, NamedTuple

from cuda.bindings import driver as cu

from vllm_ds4_overlay.base.errors import Ds4Error
from vllm_ds4_overlay.base.units import MIB, round_up
from vllm_ds4_overlay.transport.abi import BLOCK_THREADS, KERNELS, Call, ChannelView
from vllm_ds4_overlay.transport.compiler import checked

_IPC_HANDLE_BYTES = 64  # CU_IPC_HANDLE_SIZE
_IPC_GRANULE_BYTES = 2 * MIB  # A smaller allocation shares its block, which IPC exports whole.


class IpcHandle(NamedTuple):
    content: bytes
    pid: int
    address: int


class Driver:
    """Calls the driver in the device's primary context, which is torch's, from any thread."""

    def __init__(self, ordinal: int) -> None:
        checked(cu.cuInit, 0)
        (device,) = checked(cu.cuDeviceGet, ordinal)
        (self._context,) = checked(cu.cuDevicePrimaryCtxRetain, device)
        (self.version,) = checked(cu.cuDriverGetVersion)
        self._kernels: list[Any] = []
        self._attributes: list[Any] = []

    def _call(self, function: Any, *arguments: Any) -> list[Any]:
        checked(cu.cuCtxPushCurrent, self._context)
        try:
            return checked(function, *arguments)
        finally:
            cu.cuCtxPopCurrent()

    def load(self, cubin: bytes, *, dependent_launch: bool) -> None:
        """Loads the kernels, for good: captured graphs may outlive their `AllReduce`.

        cuModuleGetFunction also ends lazy loading, which would stall behind a waiting kernel.
        """
        (module,) = self._call(cu.cuModuleLoadData, cubin)
        self._kernels = [self._call(cu.cuModuleGetFunction, module, k.encode())[0] for k in KERNELS]
        if dependent_launch:
            attribute, names = cu.CUlaunchAttribute(), cu.CUlaunchAttributeID
            attribute.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            self._attributes = [attribute]

    def blocks_per_sm(self) -> list[int]:
        occupancy = cu.cuOccupancyMaxActiveBlocksPerMultiprocessor
        return [self._call(occupancy, kernel, BLOCK_THREADS, 0)[0] for kernel in self._kernels]

    def launch(self, view: ChannelView, call: Call, blocks: int, stream: int) -> None:
        """Queues the kernel. A graph capture turns a dependent launch into a programmatic edge."""
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = BLOCK_THREADS, 1, 1
        config.hStream = cu.CUstream(stream)
        config.attrs, config.numAttrs = self._attributes, len(self._attributes)
        # The driver copies both structures before it returns, also during capture.
        arguments = (ctypes.c_void_p * 2)(ctypes.addressof(view), ctypes.addressof(call))
        kernel = self._kernels[view.at_sender]
        self._call(cu.cuLaunchKernelEx, config, kernel, ctypes.addressof(arguments), 0)

    def synchronize(self) -> None:
        self._call(cu.cuCtxSynchronize)

    def allocate_zeroed(self, num_bytes: int) -> int:
        (address,) = self._call(cu.cuMemAlloc, num_bytes)
        self._call(cu.cuMemsetD8, address, 0, num_bytes)
        self.synchronize()  # A memset returns before it is done.
        return int(address)

    def free(self, address: int) -> None:
        self._call(cu.cuMemFree, address)

    def write(self, address: int, content: bytes) -> None:
        self._call(cu.cuMemcpyHtoD, address, content, len(content))
        self.synchronize()  # A copy from pageable memory may return before it has landed.

    def read(self, address: int, num_bytes: int) -> bytes:
        content = bytearray(num_bytes)
        self._call(cu.cuMemcpyDtoH, content, address, num_bytes)
        return bytes(content)

    def export_zeroed(self, num_bytes: int) -> IpcHandle:
        """Allocates memory and zeroes it before making its handle, so no peer's write is lost."""
        address = self.allocate_zeroed(round_up(num_bytes, _IPC_GRANULE_BYTES))
        try:
            (handle,) = self._call(cu.cuIpcGetMemHandle, address)
        except Ds4Error:
            self.free(address)
            raise
        # By address, since newer bindings hide the handle's one field.
        return IpcHandle(ctypes.string_at(handle.getPtr(), _IPC_HANDLE_BYTES), os.getpid(), address)

    def open(self, exported: IpcHandle) -> int:
        handle = cu.CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), exported.content, _IPC_HANDLE_BYTES)
        flags = cu.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.value
        return int(self._call(cu.cuIpcOpenMemHandle, handle, flags)[0])

    def close(self, address: int) -> None:
        self._call(cu.cuIpcCloseMemHandle, address)

    def pin(self, host_address: int, num_bytes: int) -> int:
        self._call(cu.cuMemHostRegister, host_address, num_bytes, cu.CU_MEMHOSTREGISTER_DEVICEMAP)
        return int(self._call(cu.cuMemHostGetDevicePointer, host_address, 0)[0])

    def unpin(self, host_address: int) -> None:
        self._call(cu.cuMemHostUnregister, host_address)

    def new_stream(self) -> int:
        """Creates a stream outside torch's pool, which gives the same one out again after 32."""
        flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        return int(self._call(cu.cuStreamCreate, flags)[0])

    def capture_id(self, stream: int) -> int | None:
        # CUDA 12 and 13 return different things after these two.
        status, number, *_ = self._call(cu.cuStreamGetCaptureInfo, cu.CUstream(stream))
        active = status == cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE
        return int(number) if active else None

    def order(self, earlier_stream: int, later_stream: int) -> None:
        flags = cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value
        (event,) = self._call(cu.cuEventCreate, flags)
        try:
            self._call(cu.cuEventRecord, event, cu.CUstream(earlier_stream))
            self._call(cu.cuStreamWaitEvent, cu.CUstream(later_stream), event, 0)
        finally:
            self._call(cu.cuEventDestroy, event)  # The driver keeps it until the wait is over.

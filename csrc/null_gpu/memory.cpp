// Device memory is address space on the host. Only small copies touch it, so weights cost no RAM.
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <map>

#include "null_gpu.h"

namespace null_gpu {
namespace {

constexpr size_t kGranuleBytes = 2 << 20;
constexpr size_t kLargestCopyBytes = 1 << 20;

enum class Kind { allocated, reserved, pinned, registered };  // only `allocated` fills the card
struct Range {
  size_t bytes;
  Kind kind;
};
// Physical memory lives until its handle is released and its last mapping is gone.
struct Physical {
  size_t bytes, charged_bytes;
  int users;
};
auto& ranges = *new std::map<uintptr_t, Range>;
auto& physical = *new std::map<CUmemGenericAllocationHandle, Physical>;
auto& mappings = *new std::map<CUdeviceptr, CUmemGenericAllocationHandle>;
size_t used_bytes = 0;

size_t round_up(size_t value, size_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

template <class Pointer>
Status map_range(Pointer* out, size_t bytes, Kind kind, size_t alignment = kGranuleBytes) {
  Lock lock(state_mutex);
  if (bytes == 0) return give(out, 0);
  bytes = round_up(bytes, getpagesize());
  if (kind == Kind::allocated && bytes > free_bytes()) return {CUDA_ERROR_OUT_OF_MEMORY};
  void* mapped = mmap(nullptr, bytes + alignment, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED)
    return refuse("this host gives no more address space; see `ulimit -v` and vm.overcommit_memory",
                  CUDA_ERROR_OUT_OF_MEMORY);
  const uintptr_t first = uintptr_t(mapped), start = round_up(first, alignment);
  munmap(mapped, start - first);
  munmap((void*)(start + bytes), first + alignment - start);
  madvise((void*)start, bytes, MADV_NOHUGEPAGE);  // a small copy would fill a whole huge page
  ranges[start] = {bytes, kind};
  if (kind == Kind::allocated) used_bytes += bytes;
  return give(out, start);
}

Status unmap_range(uintptr_t start) {
  Lock lock(state_mutex);
  if (start == 0) return ok;
  const auto range = ranges.extract(start);
  if (!range) return refuse("memory was freed that is not allocated");
  if (range.mapped().kind == Kind::allocated) used_bytes -= range.mapped().bytes;
  if (range.mapped().kind != Kind::registered) munmap((void*)start, range.mapped().bytes);
  return ok;
}

Status register_range(void* start, size_t bytes) {
  Lock lock(state_mutex);
  ranges[uintptr_t(start)] = {bytes, Kind::registered};
  return ok;
}

// The start and the range that hold an address; zeros for memory that CUDA does not know.
std::pair<uintptr_t, Range> range_of(uintptr_t address) {
  Lock lock(state_mutex);
  auto found = ranges.upper_bound(address);
  if (found == ranges.begin()) return {};
  --found;
  if (address - found->first >= found->second.bytes) return {};
  return *found;
}

cudaMemoryType type_of(uintptr_t address) {
  const auto [start, range] = range_of(address);
  if (start == 0) return cudaMemoryTypeUnregistered;
  const bool on_host = range.kind == Kind::pinned || range.kind == Kind::registered;
  return on_host ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
}

bool overruns(const void* pointer, size_t bytes) {
  const auto [start, range] = range_of(uintptr_t(pointer));
  return start && uintptr_t(pointer) + bytes > start + range.bytes;
}

// Small tensors keep their values, since the host reads back indices and sizes that it wrote.
// torch keeps those in allocations of one granule; a small part of a larger one is an expert.
bool is_written(void* to, size_t bytes, CUstream stream) {
  const Range range = range_of(uintptr_t(to)).second;
  const bool in_large_tensor = range.kind == Kind::allocated && range.bytes > kGranuleBytes;
  return bytes <= kLargestCopyBytes && !in_large_tensor && !is_capturing(stream);
}

Status copy(void* to, const void* from, size_t bytes, CUstream stream = nullptr) {
  if (overruns(to, bytes) || overruns(from, bytes)) return refuse("a copy overruns its allocation");
  if (is_written(to, bytes, stream)) memmove(to, from, bytes);
  return enqueue(stream, {});
}

Status fill(void* to, int value, size_t bytes, CUstream stream = nullptr) {
  if (overruns(to, bytes)) return refuse("a fill overruns its allocation");
  if (is_written(to, bytes, stream)) memset(to, value, bytes);
  return enqueue(stream, {});
}

Status new_physical(CUmemGenericAllocationHandle* handle, size_t bytes, size_t charged_bytes) {
  Lock lock(state_mutex);
  if (charged_bytes > free_bytes()) return {CUDA_ERROR_OUT_OF_MEMORY};
  used_bytes += charged_bytes;
  physical[*handle = new_handle()] = {bytes, charged_bytes, 1};
  return ok;
}

// An IPC handle holds only the size: a peer maps memory of its own, which no kernel will read.
Status export_range(void* handle, uintptr_t address) {
  const auto [start, range] = range_of(address);
  if (!start || range.kind != Kind::allocated)
    return refuse("IPC can only export allocated memory");
  memcpy(memset(handle, 0, CU_IPC_HANDLE_SIZE), &range.bytes, sizeof range.bytes);
  return ok;
}

template <class Pointer>
Status import_range(Pointer* out, const void* handle) {
  if (!card().peer_access) return {CUDA_ERROR_PEER_ACCESS_UNSUPPORTED};
  size_t bytes;
  memcpy(&bytes, handle, sizeof bytes);
  return map_range(out, bytes, Kind::reserved);
}

}  // namespace

size_t free_bytes() {
  Lock lock(state_mutex);
  return card().memory_bytes - card().context_bytes - used_bytes;
}

}  // namespace null_gpu

using namespace null_gpu;

extern "C" {

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  give(free, free_bytes());
  return give(total, card().memory_bytes);
}
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return Status{cuMemGetInfo(free, total)};
}

cudaError_t cudaMalloc(void** out, size_t bytes) { return map_range(out, bytes, Kind::allocated); }
cudaError_t cudaMallocAsync(void** out, size_t bytes, cudaStream_t) {
  return cudaMalloc(out, bytes);
}
CUresult cuMemAlloc(CUdeviceptr* out, size_t bytes) {
  return map_range(out, bytes, Kind::allocated);
}
cudaError_t cudaFree(void* start) { return unmap_range(uintptr_t(start)); }
cudaError_t cudaFreeAsync(void* start, cudaStream_t) { return cudaFree(start); }
CUresult cuMemFree(CUdeviceptr start) { return unmap_range(start); }

cudaError_t cudaMallocHost(void** out, size_t bytes) { return map_range(out, bytes, Kind::pinned); }
cudaError_t cudaHostAlloc(void** out, size_t bytes, unsigned) { return cudaMallocHost(out, bytes); }
cudaError_t cudaFreeHost(void* start) { return cudaFree(start); }
cudaError_t cudaHostRegister(void* start, size_t bytes, unsigned) {
  return register_range(start, bytes);
}
CUresult cuMemHostRegister(void* start, size_t bytes, unsigned) {
  return register_range(start, bytes);
}
cudaError_t cudaHostUnregister(void* start) { return cudaFree(start); }
CUresult cuMemHostUnregister(void* start) { return unmap_range(uintptr_t(start)); }
CUresult cuMemHostGetDevicePointer(CUdeviceptr* out, void* host, unsigned) {
  if (type_of(uintptr_t(host)) != cudaMemoryTypeHost) return refuse("host memory is not pinned");
  return give(out, host);
}
cudaError_t cudaHostGetDevicePointer(void** out, void* host, unsigned flags) {
  return Status{cuMemHostGetDevicePointer((CUdeviceptr*)out, host, flags)};
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  return copy(to, from, bytes);
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  return copy(to, from, bytes, stream);
}
CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
  return copy((void*)to, from, bytes);
}
CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) {
  return copy(to, (const void*)from, bytes);
}
// KV offloading asks for CUDA 12.8's form, to which the header no longer gives a name.
CUresult copy_batch(void** to, void** from, size_t* bytes, size_t count, void*, size_t*, size_t,
                    size_t* failed, CUstream stream) asm("cuMemcpyBatchAsync");
CUresult copy_batch(void** to, void** from, size_t* bytes, size_t count, void*, size_t*, size_t,
                    size_t* failed, CUstream stream) {
  if (stream == nullptr) return refuse("a batch of copies cannot use the default stream");
  for (*failed = 0; *failed < count; ++*failed)
    if (CUresult error = copy(to[*failed], from[*failed], bytes[*failed], stream)) return error;
  return ok;
}
cudaError_t cudaMemset(void* to, int value, size_t bytes) { return fill(to, value, bytes); }
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return fill(to, value, bytes, stream);
}
CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, size_t bytes) {
  return fill((void*)to, value, bytes);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* pointer) {
  *found = {};
  found->type = type_of(uintptr_t(pointer));
  found->device = current_device;
  if (found->type != cudaMemoryTypeUnregistered) found->devicePointer = (void*)pointer;
  if (found->type != cudaMemoryTypeDevice) found->hostPointer = (void*)pointer;
  return ok;
}
CUresult cuPointerGetAttribute(void* out, CUpointer_attribute which, CUdeviceptr address) {
  const auto [start, range] = range_of(address);
  if (start == 0) return CUDA_ERROR_INVALID_VALUE;
  switch (which) {
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      return give((CUdeviceptr*)out, address);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return give((unsigned*)out, type_of(address));
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return give((int*)out, current_device);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return give((CUdeviceptr*)out, start);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return give((size_t*)out, range.bytes);
    default:
      note("unanswered", "cuPointerGetAttribute " + std::to_string(which));
      return CUDA_ERROR_NOT_SUPPORTED;
  }
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* pointer) {
  return export_range(handle, uintptr_t(pointer));
}
CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  return export_range(handle, address);
}
cudaError_t cudaIpcOpenMemHandle(void** out, cudaIpcMemHandle_t handle, unsigned) {
  return import_range(out, &handle);
}
CUresult cuIpcOpenMemHandle(CUdeviceptr* out, CUipcMemHandle handle, unsigned) {
  return import_range(out, &handle);
}
cudaError_t cudaIpcCloseMemHandle(void* start) { return cudaFree(start); }
CUresult cuIpcCloseMemHandle(CUdeviceptr start) { return unmap_range(start); }

// Virtual memory management, which holds vLLM's KV cache.
CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return give(bytes, kGranuleBytes);
}
CUresult cuMemAddressReserve(CUdeviceptr* out, size_t bytes, size_t alignment, CUdeviceptr,
                             unsigned long long) {
  return map_range(out, bytes, Kind::reserved, std::max(alignment, kGranuleBytes));
}
CUresult cuMemAddressFree(CUdeviceptr start, size_t) { return unmap_range(start); }
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp*,
                     unsigned long long) {
  if (bytes % kGranuleBytes) return refuse("physical memory is not a whole number of granules");
  return new_physical(handle, bytes, bytes);
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  Lock lock(state_mutex);
  const auto found = physical.find(handle);
  if (found == physical.end()) return refuse("physical memory was released twice");
  if (--found->second.users == 0) used_bytes -= physical.extract(found).mapped().charged_bytes;
  return ok;
}
CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t, CUmemGenericAllocationHandle handle,
                  unsigned long long) {
  Lock lock(state_mutex);
  if (!physical.count(handle) || overruns((void*)address, bytes) || mappings.count(address))
    return refuse("memory was mapped twice, or outside its reservation");
  ++physical[mappings[address] = handle].users;
  return ok;
}
CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
  Lock lock(state_mutex);
  for (auto at = mappings.lower_bound(address);
       at != mappings.end() && at->first < address + bytes;) {
    cuMemRelease(at->second);
    at = mappings.erase(at);
  }
  return ok;
}
// A shared handle is a file of the memory's size.
CUresult cuMemExportToShareableHandle(void* out, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long) {
  Lock lock(state_mutex);
  if (type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) return CUDA_ERROR_NOT_SUPPORTED;
  const int file = memfd_create("null-gpu", MFD_CLOEXEC);
  if (ftruncate(file, physical[handle].bytes)) return CUDA_ERROR_OPERATING_SYSTEM;
  return give((int*)out, file);
}
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* file,
                                        CUmemAllocationHandleType) {
  struct stat facts;
  if (fstat(int(intptr_t(file)), &facts)) return CUDA_ERROR_OPERATING_SYSTEM;
  return new_physical(handle, facts.st_size, 0);
}

}  // extern "C"

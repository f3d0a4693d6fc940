// A libcuda.so.1 for machines without a GPU, compiled against NVIDIA's cuda.h. Through it the real
// cuda.bindings carry the transport's real driver calls, and a launch runs the CPU build.
//
// It shows that arguments arrive in the right form and that the documented rules below are kept.
// It shows nothing about a real driver or GPU.
#include <cuda.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <string>

#include "host.cpp"

namespace {

struct Memory {
  size_t size;
  int fd;
};

struct Exported {
  char path[48];
  size_t size;
  pid_t pid;
};

const auto kContext = reinterpret_cast<CUcontext>(0xC0);
thread_local int pushed;
std::map<CUdeviceptr, Memory> owned, imported;
std::map<void*, size_t> pinned;
std::map<CUdeviceptr, size_t> memsets_pending;
std::map<CUevent, bool> events;
uintptr_t handles_made = 0x100;

void* pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

CUdeviceptr map(int fd, size_t size) {
  return reinterpret_cast<CUdeviceptr>(mmap(0, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
}

CUresult release(std::map<CUdeviceptr, Memory>& from, CUdeviceptr address) {
  if (!from.count(address)) return CUDA_ERROR_INVALID_VALUE;
  munmap(pointer(address), from[address].size);
  close(from[address].fd);
  from.erase(address);
  return CUDA_SUCCESS;
}

bool on_device(const void* address) {
  const auto at = reinterpret_cast<CUdeviceptr>(address);
  for (const auto* memories : {&owned, &imported}) {
    for (const auto& [start, memory] : *memories) {
      if (at - start < memory.size) return true;
    }
  }
  for (const auto& [start, size] : pinned) {
    if (at - reinterpret_cast<CUdeviceptr>(start) < size) return true;
  }
  return false;
}

}  // namespace

#define REQUIRE(condition)                        \
  if (!pushed) return CUDA_ERROR_INVALID_CONTEXT; \
  if (!(condition)) return CUDA_ERROR_INVALID_VALUE
#define THEN(effect) return (effect), CUDA_SUCCESS

CUresult cuInit(unsigned flags) { return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { THEN(*version = CUDA_VERSION); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { THEN(*device = ordinal); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { THEN(*context = kContext); }
CUresult cuCtxPushCurrent(CUcontext context) { THEN(pushed += context == kContext); }
CUresult cuCtxPopCurrent(CUcontext*) { THEN(--pushed); }

CUresult cuCtxSynchronize() {
  REQUIRE(true);
  for (const auto& [address, size] : memsets_pending) std::memset(pointer(address), 0, size);
  THEN(memsets_pending.clear());
}

CUresult cuModuleLoadData(CUmodule* loaded, const void* image) {
  REQUIRE(std::memcmp(image, "\177ELF", 4) == 0);
  THEN(*loaded = reinterpret_cast<CUmodule>(++handles_made));
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  const std::map<std::string, uintptr_t> at_sender{{"ds4_all_reduce_at_receiver", 0},
                                                   {"ds4_all_reduce_at_sender", 1}};
  REQUIRE(at_sender.count(name));
  THEN(*function = reinterpret_cast<CUfunction>(1 + at_sender.at(name)));
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int threads, size_t) {
  REQUIRE(threads == 256);
  THEN(*blocks = 3);
}

// The device is an sm_120, so every launch must be a programmatic dependent one.
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void** extra) {
  REQUIRE(config->gridDimX >= 1 && config->gridDimX <= 32 && config->blockDimX == 256);
  REQUIRE(config->gridDimY * config->gridDimZ * config->blockDimY * config->blockDimZ == 1);
  REQUIRE(!config->sharedMemBytes && !extra && config->numAttrs == 1);
  REQUIRE(config->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
  REQUIRE(config->attrs->value.programmaticStreamSerializationAllowed == 1);
  const auto* channel = static_cast<ChannelView*>(arguments[0]);
  Call call = *static_cast<Call*>(arguments[1]);
  REQUIRE(on_device(channel->state) && on_device(channel->failed) && on_device(channel->status));
  for (u32 step = 1; step < kWorld && !*channel->failed; ++step) {
    const u32 peer = peer_at(*channel, step);
    REQUIRE(on_device(channel->send_to[peer]) && on_device(channel->receive_from[peer]));
  }
  REQUIRE(!channel->at_sender || *channel->failed || on_device(channel->history));
  REQUIRE(channel->at_sender == reinterpret_cast<uintptr_t>(function) - 1);
  THEN(ds4_all_reduce(channel, &call));
}

// Fresh memory is not zero, and a memset lands only at the next synchronisation.
CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  const int fd = memfd_create("device", 0);
  REQUIRE(size && ftruncate(fd, size) == 0);
  owned[*address = map(fd, size)] = {size, fd};
  THEN(std::memset(pointer(*address), 0x11, size));
}

CUresult cuMemsetD8(CUdeviceptr address, unsigned char value, size_t size) {
  REQUIRE(value == 0 && owned.count(address) && size <= owned[address].size);
  THEN(memsets_pending[address] = size);
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t size) {
  REQUIRE(on_device(pointer(to)));
  THEN(std::memcpy(pointer(to), from, size));
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) {
  REQUIRE(on_device(pointer(from)));
  THEN(std::memcpy(to, pointer(from), size));
}

CUresult cuMemFree(CUdeviceptr address) { return release(owned, address); }
CUresult cuIpcCloseMemHandle(CUdeviceptr address) { return release(imported, address); }

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  REQUIRE(owned.count(address) && !memsets_pending.count(address));
  Exported exported{{}, owned[address].size, getpid()};
  std::snprintf(exported.path, sizeof exported.path, "/proc/%d/fd/%d", getpid(), owned[address].fd);
  static_assert(sizeof exported == sizeof *handle);
  THEN(std::memcpy(handle, &exported, sizeof exported));
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle, unsigned flags) {
  Exported exported;
  std::memcpy(&exported, &handle, sizeof exported);
  REQUIRE(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS && exported.pid != getpid());
  if (getenv("STAND_IN_HAS_NO_P2P")) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
  const int fd = open(exported.path, O_RDWR);
  THEN((imported[*address = map(fd, exported.size)] = {exported.size, fd}));
}

CUresult cuMemHostRegister(void* address, size_t size, unsigned flags) {
  REQUIRE(flags & CU_MEMHOSTREGISTER_DEVICEMAP && !pinned.count(address));
  THEN(pinned[address] = size);
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* mapped, void* address, unsigned flags) {
  REQUIRE(pinned.count(address) && flags == 0);
  THEN(*mapped = reinterpret_cast<CUdeviceptr>(address));
}

CUresult cuMemHostUnregister(void* address) {
  REQUIRE(pinned.erase(address));
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  REQUIRE(flags == CU_STREAM_NON_BLOCKING);
  THEN(*stream = reinterpret_cast<CUstream>(++handles_made));
}

// Stream 77 is for ever part of capture 5.
CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                                CUgraph*, const CUgraphNode**, const CUgraphEdgeData**, size_t*) {
  REQUIRE(true);
  const bool active = stream == reinterpret_cast<CUstream>(77);
  *id = 5;
  THEN(*status = active ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  REQUIRE(flags == CU_EVENT_DISABLE_TIMING);
  THEN(events[*event = reinterpret_cast<CUevent>(++handles_made)] = false);
}

CUresult cuEventRecord(CUevent event, CUstream) {
  REQUIRE(events.count(event));
  THEN(events[event] = true);
}

CUresult cuStreamWaitEvent(CUstream, CUevent event, unsigned flags) {
  REQUIRE(events.count(event) && events[event] && flags == 0);
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) { THEN(events.erase(event)); }

CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t,
                          CUdriverProcAddressQueryResult*) {
  void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = nullptr;
  for (const char* suffix : {"", "_v2", "_v3"}) {
    if (!*function) *function = dlsym(self, (std::string(name) + suffix).c_str());
  }
  return CUDA_SUCCESS;
}

extern "C" size_t stand_in_holdings() {
  return owned.size() + imported.size() + pinned.size() + events.size();
}

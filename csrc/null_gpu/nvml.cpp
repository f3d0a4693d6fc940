// NVML. No wheel ships its header, so the types follow its reference manual.
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "null_gpu.h"

using namespace null_gpu;

namespace {

using Device = uintptr_t;  // the device's number plus one, which is also its PCI bus
constexpr int kInvalidArgument = 2, kNotSupported = 3;
constexpr int kP2pOverNvlink = 2, kP2pOk = 0, kP2pNotSupported = 5;

struct Memory {
  unsigned long long total, free, used;
};

template <class... Values>
int print(char* out, unsigned size, const char* format, Values... values) {
  snprintf(out, size, format, values...);
  return 0;
}

}  // namespace

extern "C" {

const char* nvmlErrorString(int) { return "not supported by the null GPU"; }
int nvmlSystemGetDriverVersion(char* out, unsigned size) { return print(out, size, "%s", "595.0"); }
int nvmlSystemGetCudaDriverVersion_v2(int* version) { return give(version, kDriverVersion).code; }
int nvmlDeviceGetCount_v2(unsigned* count) { return give(count, card().count).code; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device* device) {
  return index < unsigned(card().count) ? give(device, index + 1).code : kInvalidArgument;
}
int nvmlDeviceGetHandleByPciBusId_v2(const char* address, Device* device) {
  return sscanf(address, "%*x:%lx", device) == 1 ? 0 : kInvalidArgument;
}
int nvmlDeviceGetHandleByUUID(const char* uuid, Device* device) {
  const char* last_group = strrchr(uuid, '-');
  return last_group && sscanf(last_group, "-%lx", device) == 1 ? 0 : kInvalidArgument;
}
int nvmlDeviceGetIndex(Device device, unsigned* index) { return give(index, device - 1).code; }
int nvmlDeviceGetName(Device, char* out, unsigned size) {
  return print(out, size, "%s", card().name);
}
int nvmlDeviceGetUUID(Device device, char* out, unsigned size) {
  return print(out, size, "GPU-00000000-0000-0000-0000-%012lx", device);
}
int nvmlDeviceGetCudaComputeCapability(Device, int* major, int* minor) {
  give(major, card().major);
  return give(minor, card().minor).code;
}
int nvmlDeviceGetMemoryInfo(Device, Memory* memory) {
  if (card().integrated) return kNotSupported;
  *memory = {card().memory_bytes, free_bytes(), card().memory_bytes - free_bytes()};
  return 0;
}
int nvmlDeviceGetP2PStatus(Device, Device, int capability, int* status) {
  const bool has = capability == kP2pOverNvlink ? card().nvlink : card().peer_access;
  return give(status, has ? kP2pOk : kP2pNotSupported).code;
}

// The null GPU is on no NUMA node and in no fabric, and has no confidential computing.
int nvmlSystemGetConfComputeState() { return kNotSupported; }
int nvmlSystemGetConfComputeSettings() { return kNotSupported; }
int nvmlDeviceGetNumaNodeId() { return kNotSupported; }
int nvmlDeviceGetCpuAffinity() { return kNotSupported; }
int nvmlDeviceGetGpuFabricInfoV() { return kNotSupported; }

}  // extern "C"

// Errors, and the record of calls that the null GPU refused or does not know.
#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <set>
#include <utility>

#include "null_gpu.h"

namespace null_gpu {

std::recursive_mutex state_mutex;
static thread_local cudaError_t last_error = cudaSuccess;

Status::operator cudaError_t() const {
  if (code != CUDA_SUCCESS) last_error = cudaError_t(code);
  return cudaError_t(code);
}

uintptr_t new_handle() {
  static std::atomic<uintptr_t> last{0x10000};  // above CUDA's own special streams
  return last += 16;
}

void note(const char* event, const std::string& text) {
  const char* path = getenv("DS4_NULL_GPU_JOURNAL");
  const int file = path ? open(path, O_WRONLY | O_APPEND | O_CLOEXEC) : dup(STDERR_FILENO);
  dprintf(file, "{\"event\": \"%s\", \"text\": \"%s\"}\n", event, text.c_str());
  close(file);
}

Status refuse(const std::string& why, int code) {
  note("refused", why);
  return {code};
}

static std::string library_at(const void* address) {
  Dl_info found;
  return dladdr(address, &found) ? basename(found.dli_fname) : "compiled code";
}

static const char* describe(int code) {
  switch (code) {
    case CUDA_SUCCESS:
      return "no error";
    case CUDA_ERROR_OUT_OF_MEMORY:
      return "out of memory";
    case CUDA_ERROR_NOT_SUPPORTED:
      return "not supported by the null GPU";
    default:
      return "an error on the null GPU";
  }
}

}  // namespace null_gpu

using namespace null_gpu;

extern "C" {

// Every generated stub ends here. One that would have to return data fails with `failure`.
int ds4_null_gpu_unknown(const char* name, int failure, const void* caller) {
  static auto& seen = *new std::set<const char*>;  // never freed: libraries call at exit too
  Lock lock(state_mutex);
  if (!seen.insert(name).second) return failure;
  note(failure ? "unanswered" : "unknown", name + (" (from " + library_at(caller) + ")"));
  return failure;
}

// NVIDIA's own libraries reach the driver's private interfaces here. NVRTC does without them.
CUresult cuGetExportTable(const void**, const CUuuid*) {
  const void* caller = __builtin_return_address(0);
  if (library_at(caller).starts_with("libnvrtc")) return CUDA_ERROR_NOT_SUPPORTED;
  return Status{ds4_null_gpu_unknown(__func__, CUDA_ERROR_NOT_SUPPORTED, caller)};
}

CUresult cuLogsRegisterCallback(CUlogsCallback, void*, CUlogsCallbackHandle* out) {
  return give(out, new_handle());
}
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorString(cudaError_t code) { return describe(code); }
const char* cudaGetErrorName(cudaError_t code) { return describe(code); }
CUresult cuGetErrorString(CUresult code, const char** text) { return give(text, describe(code)); }
CUresult cuGetErrorName(CUresult code, const char** text) { return give(text, describe(code)); }

}  // extern "C"

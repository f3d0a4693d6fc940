// Calls that are known to need nothing from a GPU that runs nothing. None returns data to the host.
// No CUDA header is included, so that one definition serves every signature.

#define IGNORED(name) \
  extern "C" int name() { return 0; }

extern "C" int ds4_null_gpu_gemm(void* handle);
#define GEMM(name) \
  extern "C" int name(void* handle) { return ds4_null_gpu_gemm(handle); }

// Each library registers its kernels as it loads, and only hands the result back to these calls.
IGNORED(__cudaRegisterFatBinary)
IGNORED(__cudaRegisterFatBinaryEnd)
IGNORED(__cudaRegisterFunction)
IGNORED(__cudaRegisterVar)
IGNORED(__cudaUnregisterFatBinary)

IGNORED(cudaStreamDestroy)
IGNORED(cudaGraphDestroy)
IGNORED(cudaGraphExecDestroy)
IGNORED(cudaLibraryUnload)
IGNORED(cudaDeviceEnablePeerAccess)
IGNORED(cuStreamDestroy_v2)
IGNORED(cuModuleUnload)
IGNORED(cuLibraryUnload)
IGNORED(cuFuncLoad)
IGNORED(cuLogsUnregisterCallback)
IGNORED(cuFuncSetCacheConfig)
IGNORED(cuMemSetAccess)
IGNORED(cuDevicePrimaryCtxRelease_v2)

// CuTe DSL would load its kernels here through a copy of the runtime that it links for itself.
IGNORED(cuda_dialect_init_library_once)
IGNORED(cuda_dialect_unload_library_once)

IGNORED(cublasDestroy_v2)
IGNORED(cublasSetMathMode)
IGNORED(cublasSetPointerMode_v2)
IGNORED(cublasSetWorkspace_v2)
IGNORED(cublasLtDestroy)
IGNORED(cublasLtMatmulDescDestroy)
IGNORED(cublasLtMatmulDescSetAttribute)
IGNORED(cublasLtMatmulPreferenceDestroy)
IGNORED(cublasLtMatmulPreferenceSetAttribute)
IGNORED(cublasLtMatrixLayoutDestroy)
IGNORED(cublasLtMatrixLayoutSetAttribute)
GEMM(cublasGemmEx)
GEMM(cublasGemmStridedBatchedEx)
GEMM(cublasSgemm_v2)
GEMM(cublasSgemmEx)
GEMM(cublasSgemmStridedBatched)
GEMM(cublasSgemv_v2)

IGNORED(ncclGroupStart)
IGNORED(ncclGroupEnd)
IGNORED(ncclCommAbort)
IGNORED(ncclCommDestroy)
IGNORED(ncclCommFinalize)

IGNORED(nvmlInit)
IGNORED(nvmlInit_v2)
IGNORED(nvmlInitWithFlags)
IGNORED(nvmlShutdown)

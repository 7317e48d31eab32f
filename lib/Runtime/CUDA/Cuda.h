//===- Cuda.h - Calling NVIDIA's libraries ----------------------*- C++ -*-===//
//
// The runtime does not link CUDA, cuBLASLt, cuDNN or NCCL, so that CPU programs
// run on a machine without them. Each library is loaded when one of its
// functions is first called. `cuda::cudaMalloc(...)`, for example, calls the
// function of that name, and throws if it returns an error.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_CUDA_H
#define DTENSOR_LIB_RUNTIME_CUDA_CUDA_H

#include "Support/Error.h"

#include <cublasLt.h>
#include <nccl.h>

#include <atomic>
#include <memory>
#include <string_view>

namespace dtensor::runtime::cuda {

/// Returns the function `name` from the library that its prefix names, or null
/// if there is none. Fails if that library cannot be loaded, or is too old.
void *find(const std::string &name);
/// Like `find`, but fails instead of returning null.
void *require(const std::string &name);

/// Returns dlopen's handle for the library whose functions begin with `prefix`,
/// such as "cudnn", or null if the prefix is unknown.
void *getLibrary(std::string_view prefix);

/// Returns the library's message for `status`, which `function` has just
/// returned.
std::string describe(std::string_view function, int64_t status);

template <typename Signature>
class Function;

template <typename Result, typename... Parameters>
class Function<Result(Parameters...)> {
public:
  constexpr explicit Function(const char *name) : name(name) {}

  /// Fails unless the call succeeds.
  void operator()(Parameters... arguments) const {
    if (Result status = unchecked(arguments...))
      fail(name, " failed: ", describe(name, status));
  }

  /// Returns true on success and false for the status `expected`. Fails for any
  /// other error.
  bool unless(Result expected, Parameters... arguments) const {
    Result status = unchecked(arguments...);
    if (status && status != expected)
      fail(name, " failed: ", describe(name, status));
    return !status;
  }

  Result unchecked(Parameters... arguments) const {
    if (!address)
      address = require(name);
    return reinterpret_cast<Result (*)(Parameters...)>(address.load())(
        arguments...);
  }

private:
  const char *name;
  mutable std::atomic<void *> address = nullptr;
};

#define DTENSOR_FUNCTION(name)                                                 \
  constinit inline const Function<decltype(::name)> name(#name)
/// For a function that cuda_runtime.h overloads with a template.
#define DTENSOR_OVERLOAD(name, ...)                                            \
  constinit inline const Function<std::remove_pointer_t<                       \
      decltype(static_cast<cudaError_t (*)(__VA_ARGS__)>(::name))>>            \
      name(#name)

DTENSOR_FUNCTION(cudaDeviceCanAccessPeer);
DTENSOR_FUNCTION(cudaDeviceGetP2PAttribute);
DTENSOR_FUNCTION(cudaDeviceEnablePeerAccess);
DTENSOR_FUNCTION(cudaDeviceGetAttribute);
DTENSOR_FUNCTION(cudaDeviceGetByPCIBusId);
DTENSOR_FUNCTION(cudaDeviceGetPCIBusId);
DTENSOR_FUNCTION(cudaDeviceGetStreamPriorityRange);
DTENSOR_FUNCTION(cudaDeviceSynchronize);
DTENSOR_FUNCTION(cudaEventCreateWithFlags);
DTENSOR_FUNCTION(cudaEventDestroy);
DTENSOR_FUNCTION(cudaEventQuery);
DTENSOR_FUNCTION(cudaEventRecord);
DTENSOR_FUNCTION(cudaEventRecordWithFlags);
DTENSOR_FUNCTION(cudaEventSynchronize);
DTENSOR_FUNCTION(cudaFree);
DTENSOR_FUNCTION(cudaFreeHost);
DTENSOR_OVERLOAD(cudaFuncGetAttributes, cudaFuncAttributes *, const void *);
DTENSOR_FUNCTION(cudaGetDevice);
DTENSOR_FUNCTION(cudaGetErrorString);
DTENSOR_FUNCTION(cudaGetLastError);
DTENSOR_FUNCTION(cudaGraphDestroy);
DTENSOR_FUNCTION(cudaGraphExecDestroy);
DTENSOR_FUNCTION(cudaGraphExecKernelNodeSetParams);
DTENSOR_FUNCTION(cudaGraphInstantiateWithFlags);
DTENSOR_FUNCTION(cudaGraphLaunch);
DTENSOR_FUNCTION(cudaGraphNodeSetEnabled);
DTENSOR_OVERLOAD(cudaHostAlloc, void **, size_t, unsigned);
DTENSOR_FUNCTION(cudaIpcCloseMemHandle);
DTENSOR_FUNCTION(cudaIpcGetMemHandle);
DTENSOR_FUNCTION(cudaIpcOpenMemHandle);
DTENSOR_FUNCTION(cudaLaunchKernelExC);
DTENSOR_FUNCTION(cudaLibraryGetKernel);
DTENSOR_FUNCTION(cudaLibraryLoadData);
DTENSOR_FUNCTION(cudaLibraryUnload);
DTENSOR_OVERLOAD(cudaMalloc, void **, size_t);
DTENSOR_FUNCTION(cudaMemcpyAsync);
DTENSOR_FUNCTION(cudaSetDevice);
DTENSOR_FUNCTION(cudaStreamBeginCapture);
DTENSOR_FUNCTION(cudaStreamCreateWithPriority);
DTENSOR_FUNCTION(cudaStreamDestroy);
DTENSOR_FUNCTION(cudaStreamEndCapture);
DTENSOR_FUNCTION(cudaStreamGetCaptureInfo);
DTENSOR_FUNCTION(cudaStreamIsCapturing);
DTENSOR_FUNCTION(cudaStreamQuery);
DTENSOR_FUNCTION(cudaStreamSynchronize);
DTENSOR_FUNCTION(cudaStreamUpdateCaptureDependencies);
DTENSOR_FUNCTION(cudaStreamWaitEvent);
DTENSOR_FUNCTION(cudaThreadExchangeStreamCaptureMode);
DTENSOR_FUNCTION(cublasLtCreate);
DTENSOR_FUNCTION(cublasLtDestroy);
DTENSOR_FUNCTION(cublasLtGetStatusString);
DTENSOR_FUNCTION(cublasLtMatmul);
DTENSOR_FUNCTION(cublasLtMatmulAlgoGetHeuristic);
DTENSOR_FUNCTION(cublasLtMatmulDescSetAttribute);
DTENSOR_FUNCTION(cublasLtMatmulPreferenceSetAttribute);
DTENSOR_FUNCTION(cublasLtMatrixLayoutSetAttribute);
// NOLINTBEGIN(readability-identifier-naming): the header declares these.
DTENSOR_FUNCTION(cublasLtMatmulDescInit_internal);
DTENSOR_FUNCTION(cublasLtMatmulPreferenceInit_internal);
DTENSOR_FUNCTION(cublasLtMatrixLayoutInit_internal);
// NOLINTEND(readability-identifier-naming)
DTENSOR_FUNCTION(ncclCommAbort);
DTENSOR_FUNCTION(ncclCommDestroy);
DTENSOR_FUNCTION(ncclCommGetAsyncError);
DTENSOR_FUNCTION(ncclCommInitRank);
DTENSOR_FUNCTION(ncclCommRevoke);
DTENSOR_FUNCTION(ncclCommWindowDeregister);
DTENSOR_FUNCTION(ncclCommWindowRegister);
DTENSOR_FUNCTION(ncclGetErrorString);
DTENSOR_FUNCTION(ncclGetLastError);
DTENSOR_FUNCTION(ncclGetUniqueId);
DTENSOR_FUNCTION(ncclMemAlloc);
DTENSOR_FUNCTION(ncclMemFree);
#define NCCL_FUNCTION(name, kind) DTENSOR_FUNCTION(name);
#include "Support/NcclFunctions.def"

#undef DTENSOR_FUNCTION
#undef DTENSOR_OVERLOAD

template <const auto &Destroy>
struct Deleter {
  template <typename T>
  void operator()(T *handle) const {
    statusOf([&] { Destroy(handle); });
  }
};
template <typename Handle, const auto &Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Deleter<Destroy>>;

using Blas = Owned<cublasLtHandle_t, cublasLtDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using Graph = Owned<cudaGraph_t, cudaGraphDestroy>;
using GraphExec = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;
using HostMemory = Owned<void *, cudaFreeHost>;
using ImportedMemory = Owned<void *, cudaIpcCloseMemHandle>;
using Library = Owned<cudaLibrary_t, cudaLibraryUnload>;
using Memory = Owned<void *, cudaFree>;
using NcclMemory = Owned<void *, ncclMemFree>;
using Stream = Owned<cudaStream_t, cudaStreamDestroy>;

/// Calls `create`, and returns an owner of the handle that it writes through
/// its first parameter.
template <typename Owner, typename Create, typename... Arguments>
Owner make(const Create &create, Arguments... arguments) {
  typename Owner::pointer handle = nullptr;
  create(&handle, arguments...);
  return Owner(handle);
}

inline Event makeEvent() {
  return make<Event>(cudaEventCreateWithFlags, cudaEventDisableTiming);
}

/// Makes later work on `waiter` wait for the work so far on `awaited`.
inline void order(cudaStream_t awaited, cudaStream_t waiter,
                  const Event &through) {
  cudaEventRecord(through.get(), awaited);
  cudaStreamWaitEvent(waiter, through.get(), cudaEventWaitDefault);
}

int getCurrentDevice();

/// Makes a device current on this thread, for as long as it lives.
class DeviceScope {
public:
  explicit DeviceScope(int ordinal);
  DeviceScope(const DeviceScope &) = delete;
  DeviceScope &operator=(const DeviceScope &) = delete;
  ~DeviceScope();

private:
  int ordinal, previous;
};

} // namespace dtensor::runtime::cuda

#endif // DTENSOR_LIB_RUNTIME_CUDA_CUDA_H

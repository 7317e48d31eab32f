//===- DoubleKernels.h - Kernels written in LLVM IR -------------*- C++ -*-===//
//
// For the tests of the CUDA double itself.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_TEST_UNIT_RUNTIME_HELPERS_DOUBLEKERNELS_H
#define DTENSOR_TEST_UNIT_RUNTIME_HELPERS_DOUBLEKERNELS_H

#include "Helpers/Ranks.h"

#include <cuda_runtime_api.h>

#include <functional>
#include <string>

inline void inNewProcess(const std::function<void()> &body) {
  onRanks(1, [&](const char *, int) { body(); });
}

inline std::string describe(cudaError_t status) {
  return status ? cudaGetErrorString(status) : "";
}

inline std::string finish() { return describe(cudaDeviceSynchronize()); }

/// Enqueues a kernel whose body has `%p`, `%tid`, `%block`, and `%mine` and
/// `%slot`, the thread's elements of `%p` and of shared memory.
inline cudaError_t enqueue(const std::string &body, void *data, dim3 grid,
                           dim3 block, bool startsEarly = false) {
  std::string code = R"(
    @shared = internal addrspace(3) global [64 x i32] undef
    declare float @__nv_expf(float)
    define ptx_kernel void @kernel(ptr %p) "nvvm.maxntid"="128" {
      %tid = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
      %block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
      %mine = getelementptr i32, ptr %p, i32 %tid
      %slot = getelementptr i32, ptr addrspace(3) @shared, i32 %tid
    )" + body + "\nret void }";
  cudaLibrary_t library = nullptr;
  cudaKernel_t kernel = nullptr;
  void *arguments[] = {static_cast<void *>(&data)};
  cudaError_t status =
      cudaLibraryLoadData(&library, code.c_str(), {}, {}, 0, {}, {}, 0);
  if (!status)
    status = cudaLibraryGetKernel(&kernel, library, "kernel");
  cudaLaunchAttribute early = {};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = startsEarly;
  cudaLaunchConfig_t config{grid, block, 0, nullptr, &early, 1};
  return status ? status : cudaLaunchKernelExC(&config, kernel, arguments);
}

inline std::string launch(const std::string &body, void *data, dim3 grid = 1,
                          dim3 block = 64) {
  cudaError_t status = enqueue(body, data, grid, block);
  return status ? describe(status) : finish();
}

#endif // DTENSOR_TEST_UNIT_RUNTIME_HELPERS_DOUBLEKERNELS_H

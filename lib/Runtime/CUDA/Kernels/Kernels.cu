//===- Kernels.cu - The entry points of Kernels.def -----------------------===//

#include "Attention.cuh"
#include "CudnnOperands.cuh"
#include "Decode.cuh"
#include "Fingerprints.cuh"
#include "Matmul.cuh"
#include "PeerProof.cuh"

using namespace dtensor::runtime::kernels;

/// Only decoding lets the next kernel start early. Most other kernels write
/// tables that a library call reads next, and libraries have been known to read
/// such tables before their wait.
template <typename Parameter>
constexpr bool letsNextStart = false;
template <>
constexpr bool letsNextStart<Decode> = true;

/// Waits until the kernel before has ended; see CommandIssuer.h.
template <typename Parameter>
DTENSOR_DEVICE void waitForInputs() {
#if __CUDA_ARCH__ >= 900
  if constexpr (letsNextStart<Parameter>)
    cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();
#endif
}

#define KERNEL(enumerator, name, Parameter, ...)                               \
  extern "C" __global__ __launch_bounds__(blockThreads) void dtensor_##name(   \
      const __grid_constant__ Parameter p) {                                   \
    waitForInputs<Parameter>();                                                \
    __VA_ARGS__(p);                                                            \
  }
#include "Kernels.def"

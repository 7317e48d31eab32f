//===- Kernels.cu - The entry points of Kernels.def -----------------------===//

#include "Attention.cuh"
#include "CudnnOperands.cuh"
#include "Fingerprints.cuh"
#include "Matmul.cuh"

using namespace dtensor::runtime::kernels;

/// Lets the next kernel start, and waits until the one before has ended; see
/// Queue.h.
DTENSOR_DEVICE void overlap() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();
#endif
}

#define KERNEL(enumerator, name, Parameter, ...)                               \
  extern "C" __global__ __launch_bounds__(blockThreads) void dtensor_##name(   \
      const __grid_constant__ Parameter p) {                                   \
    overlap();                                                                 \
    __VA_ARGS__(p);                                                            \
  }
#include "Kernels.def"

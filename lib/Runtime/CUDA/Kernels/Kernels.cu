//===- Kernels.cu - The entry points of Kernels.def -----------------------===//

#include "Attention.cuh"
#include "CudnnOperands.cuh"
#include "Fingerprints.cuh"
#include "Matmul.cuh"

using namespace dtensor::runtime::kernels;

#define KERNEL(enumerator, name, Parameter, ...)                               \
  extern "C" __global__ __launch_bounds__(blockThreads) void dtensor_##name(   \
      const __grid_constant__ Parameter p) {                                   \
    __VA_ARGS__(p);                                                            \
  }
#include "Kernels.def"

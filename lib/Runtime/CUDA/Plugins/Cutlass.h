//===- Cutlass.h - The interface of libDTensorCutlass.so --------*- C++ -*-===//
//
// CUTLASS's host code has to link a CUDA runtime, which CPU programs do not
// need. So it is a library of its own, loaded at a program's first grouped
// matmul.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_PLUGINS_CUTLASS_H
#define DTENSOR_LIB_RUNTIME_CUDA_PLUGINS_CUTLASS_H

#include "CUDA/Kernels/Parameters.h"

#include <cuda_runtime_api.h>

namespace dtensor::runtime::cutlass {

/// Every matrix starts at a multiple of this many bytes, and so does each of
/// its rows or columns, which are as long as a multiple too.
constexpr int64_t alignment = 16;
constexpr int64_t workspaceBytes = 1 << 20;

/// c = a b for each group of `table`, on f16 or bf16. The results are
/// row-major, and b is row-major if a is not.
struct GroupedMatmul {
  kernels::GroupTable table;
  int64_t groups;
  /// A DTensorElementType each. The result has the operands' type, or f32.
  int64_t elementType, resultType;
  int64_t isARowMajor, isBRowMajor;
  /// Of the device: as in 90 for sm_90, and at least 80.
  int64_t capability, multiprocessors;
  void *workspace;
};

} // namespace dtensor::runtime::cutlass

/// Gives null, or what went wrong.
extern "C" const char *
dtensorCutlassMultiply(const dtensor::runtime::cutlass::GroupedMatmul *matmul,
                       cudaStream_t stream);

#endif // DTENSOR_LIB_RUNTIME_CUDA_PLUGINS_CUTLASS_H

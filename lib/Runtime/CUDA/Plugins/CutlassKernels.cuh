//===- CutlassKernels.cuh - What both generations share ---------*- C++ -*-===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_PLUGINS_CUTLASSKERNELS_CUH
#define DTENSOR_LIB_RUNTIME_CUDA_PLUGINS_CUTLASSKERNELS_CUH

#include "Cutlass.h"

#include <cutlass/cutlass.h>
#include <cutlass/layout/matrix.h>

namespace dtensor::runtime::cutlass {

/// For bf16 operands and results on sm_90, whose instructions no other chip
/// has.
::cutlass::Status multiplyOnHopper(const GroupedMatmul &matmul,
                                   cudaStream_t stream);

/// Calls `run` with values of CUTLASS's layouts for a and b.
template <typename Run>
::cutlass::Status withLayouts(const GroupedMatmul &matmul, Run run) {
  ::cutlass::layout::RowMajor rows;
  ::cutlass::layout::ColumnMajor columns;
  if (!matmul.isARowMajor)
    return run(columns, rows);
  return matmul.isBRowMajor ? run(rows, rows) : run(rows, columns);
}

} // namespace dtensor::runtime::cutlass

#endif // DTENSOR_LIB_RUNTIME_CUDA_PLUGINS_CUTLASSKERNELS_CUH

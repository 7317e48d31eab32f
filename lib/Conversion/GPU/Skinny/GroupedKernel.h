//===- GroupedKernel.h - A grouped matmul of a few rows ---------*- C++ -*-===//
//
// When a mixture of experts decodes, most groups have one row or none, and the
// time is that of reading the chosen experts' weights. CUTLASS would need one
// more launch for its table, and would pad each group to 128 rows.
//
// Here a block takes one SkinnyTile of one group, and finds that group's rows
// in the bounds by itself. The weights of an empty group are never read.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_GPU_SKINNY_GROUPEDKERNEL_H
#define DTENSOR_LIB_CONVERSION_GPU_SKINNY_GROUPEDKERNEL_H

#include "GPU/Launcher.h"
#include "dtensor/Dialect/Compute/IR/Compute.h"

namespace mlir::dtensor {

/// Launches that kernel if `op` has no more rows than its SkinnyExperts allow.
/// For all other sizes, `callLibrary` emits the host's code.
LogicalResult launchGroupedMatmul(Launcher &launcher,
                                  compute::GroupedMatmulOp op,
                                  function_ref<void()> callLibrary);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_GPU_SKINNY_GROUPEDKERNEL_H

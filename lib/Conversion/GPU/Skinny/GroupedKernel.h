//===- GroupedKernel.h - A grouped matmul of a few rows ---------*- C++ -*-===//
//
// When a mixture of experts decodes, most groups have one row or none, and the
// time is that of reading the chosen experts' weights. CUTLASS would need one
// more launch for its table, and would pad each group to 128 rows.
//
// Here a block takes one SkinnyTile of one group, and finds that group's rows
// in the bounds by itself. The weights of an empty group are never read.
// Rows in no group have sums of zero, and go through the epilogue like others.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_GPU_SKINNY_GROUPEDKERNEL_H
#define DTENSOR_LIB_CONVERSION_GPU_SKINNY_GROUPEDKERNEL_H

#include "GPU/Launcher.h"
#include "GPU/Skinny/SkinnyShape.h"

namespace mlir::dtensor {

/// Launches that kernel for the first `tiles` of a plan with groups.
void launchGroups(Launcher &launcher, const SkinnyShape &shape, Value tiles);

/// Launches it for the bare `op`, if that has no more rows than its mark
/// allows. For all other sizes, `callLibrary` emits the host's code.
LogicalResult launchGroupedMatmul(Launcher &launcher,
                                  compute::GroupedMatmulOp op,
                                  function_ref<void()> callLibrary);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_GPU_SKINNY_GROUPEDKERNEL_H

//===- SweepKernel.h - The CPU kernel for a dispatch of rows ----*- C++ -*-===//
//
// Columns are spread over vector lanes. A row's scalars stay in registers, and
// its elements in the nearest cache. An out that only passes values between
// sweeps uses one row of memory for each thread.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_CPU_SWEEPKERNEL_H
#define DTENSOR_LIB_CONVERSION_CPU_SWEEPKERNEL_H

#include "CPU/KernelCaller.h"
#include "Codegen/RowNest.h"

namespace mlir::dtensor {

void callSweepKernel(KernelCaller &caller, KernelContext &context,
                     const RowNest &rows, int64_t vectorBits);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_CPU_SWEEPKERNEL_H

//===- SweepKernel.h - The CPU kernel for a kernel.rows ---------*- C++ -*-===//
//
// The CPU's code for a kernel.rows. Columns are spread over vector lanes. A
// row's scalars stay in registers, and its elements in the nearest cache. A
// buffer that only passes values between sweeps uses one row of memory for each
// thread.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_CPU_SWEEPKERNEL_H
#define DTENSOR_LIB_CONVERSION_CPU_SWEEPKERNEL_H

#include "CPU/KernelCaller.h"
#include "Codegen/RowNest.h"

namespace mlir::dtensor {

/// Whether the columns are contiguous and long enough to fill vectors. If not,
/// it is faster to run the sweeps one by one, each vectorized along its best
/// loop.
bool suitsSweepKernel(const RowNest &rows);

void callSweepKernel(KernelCaller &caller, KernelContext &context,
                     const RowNest &rows, int64_t vectorBits);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_CPU_SWEEPKERNEL_H

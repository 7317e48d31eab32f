//===- Dispatches.h - The CPU's kernels for dispatches ----------*- C++ -*-===//

#ifndef DTENSOR_LIB_CONVERSION_CPU_DISPATCHES_H
#define DTENSOR_LIB_CONVERSION_CPU_DISPATCHES_H

#include "CPU/KernelCaller.h"
#include "Outline/Dispatches.h"

namespace mlir::dtensor {

/// Adds the patterns for dispatches and generics to `outliner`. They
/// work for as long as the result lives.
std::unique_ptr<DispatchOutliner> addCpuDispatchPatterns(Outliner &outliner,
                                                         KernelCaller &caller,
                                                         int64_t vectorBits);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_CPU_DISPATCHES_H

//===- Dispatches.h - The GPU's kernels for dispatches ----------*- C++ -*-===//

#ifndef DTENSOR_LIB_CONVERSION_GPU_DISPATCHES_H
#define DTENSOR_LIB_CONVERSION_GPU_DISPATCHES_H

#include "GPU/Peers/Exchanges.h"
#include "Outline/Dispatches.h"

namespace mlir::dtensor {

/// Adds the patterns for dispatches and generics to `outliner`. They
/// work for as long as the result lives.
std::unique_ptr<DispatchOutliner> addGpuDispatchPatterns(Outliner &outliner,
                                                         Launcher &launcher,
                                                         Exchanges &exchanges);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_GPU_DISPATCHES_H

//===- Generics.h - The GPU patterns for generics ---------------*- C++ -*-===//

#ifndef DTENSOR_LIB_CONVERSION_GPU_GENERICS_H
#define DTENSOR_LIB_CONVERSION_GPU_GENERICS_H

#include "GPU/Launcher.h"
#include "Outline/Generics.h"

namespace mlir::dtensor {

/// Adds the patterns for generics and for groups of them to `outliner`. They
/// work for as long as the result lives.
std::unique_ptr<GenericOutliner> addGpuGenericPatterns(Outliner &outliner,
                                                       Launcher &launcher);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_GPU_GENERICS_H

//===- Generics.h - The CPU patterns for generics ---------------*- C++ -*-===//

#ifndef DTENSOR_LIB_CONVERSION_CPU_GENERICS_H
#define DTENSOR_LIB_CONVERSION_CPU_GENERICS_H

#include "CPU/KernelCaller.h"
#include "Outline/Generics.h"

namespace mlir::dtensor {

/// Adds the patterns for generics and for groups of them to `outliner`. They
/// work for as long as the result lives.
std::unique_ptr<GenericOutliner> addCpuGenericPatterns(Outliner &outliner,
                                                       KernelCaller &caller,
                                                       int64_t vectorBits);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_CPU_GENERICS_H

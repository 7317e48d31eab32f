//===- RecomputationAttrs.h - Activation checkpoints ------------*- C++ -*-===//

#ifndef DTENSOR_DIALECT_DTENSOR_IR_RECOMPUTATIONATTRS_H
#define DTENSOR_DIALECT_DTENSOR_IR_RECOMPUTATIONATTRS_H

#include "llvm/ADT/StringRef.h"

namespace mlir::dtensor::attr_names {

/// On an op of a joint graph: it repeats an op of the forward for the backward,
/// as an activation checkpoint does. Each run of a checkpoint has a number of
/// its own. CSE compares attributes, so it never merges the ops of two runs,
/// which would keep the first one's results alive until the second.
inline constexpr llvm::StringLiteral recomputation = "dtensor.recomputation";

} // namespace mlir::dtensor::attr_names

#endif // DTENSOR_DIALECT_DTENSOR_IR_RECOMPUTATIONATTRS_H

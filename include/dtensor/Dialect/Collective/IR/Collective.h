//===- Collective.h - The collective dialect --------------------*- C++ -*-===//
//
// Communication in the per-rank program, as a start and a wait.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_DIALECT_COLLECTIVE_IR_COLLECTIVE_H
#define DTENSOR_DIALECT_COLLECTIVE_IR_COLLECTIVE_H

#include "dtensor/Dialect/DTensor/IR/DTensor.h"
#include "mlir/Interfaces/InferIntRangeInterface.h"

#include "dtensor/Dialect/Collective/IR/CollectiveDialect.h.inc"

#define GET_TYPEDEF_CLASSES
#include "dtensor/Dialect/Collective/IR/CollectiveTypes.h.inc"

#include "dtensor/Dialect/Collective/IR/CollectiveInterfaces.h.inc"

#define GET_OP_CLASSES
#include "dtensor/Dialect/Collective/IR/CollectiveOps.h.inc"

namespace mlir::collective {

namespace attr_names {
/// On a function that all ranks have, but for the bodies of its `local`s. Only
/// then may each rank change the collectives, sure that the others do the same.
inline constexpr StringLiteral uniform = "collective.uniform";
/// Replaces `uniform` once the compiler has settled when collectives run.
inline constexpr StringLiteral scheduled = "collective.scheduled";
} // namespace attr_names

/// The indices, in its function's mesh, of the axes that `op` runs over.
dtensor::Axes getGroupAxes(StartOpInterface op);
/// The number of ranks that take part in `op` together.
int64_t getGroupSize(StartOpInterface op);

} // namespace mlir::collective

#endif // DTENSOR_DIALECT_COLLECTIVE_IR_COLLECTIVE_H

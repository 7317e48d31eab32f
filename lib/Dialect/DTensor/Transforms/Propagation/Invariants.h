//===- Invariants.h - Communication that a loop need not repeat -*- C++ -*-===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_PROPAGATION_INVARIANTS_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_PROPAGATION_INVARIANTS_H

#include "dtensor/Dialect/Flow/IR/Flow.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::dtensor {

/// The values of `body` that are the same in every iteration of `loop`, and
/// that could be computed before it.
DenseSet<Value> findInvariants(flow::RunOp loop, func::FuncOp body);

/// Moves each such redistribute that communicates before `loop`, with the ops
/// that it needs. Its result becomes an input. `body` must be placed.
void hoistInvariantMoves(flow::RunOp loop, func::FuncOp body);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_PROPAGATION_INVARIANTS_H

//===- Expansions.h - Rewrites where a rule is not enough -------*- C++ -*-===//
//
// Rewrites that express an op through `local_map` and other ops, where no
// sharding rule can describe it. Each takes an op whose operands are placed,
// inserts the replacement in front of it, and erases it. When propagation calls
// one, it goes on to place the new ops.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_RULES_EXPANSIONS_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_RULES_EXPANSIONS_H

#include "dtensor/Analysis/Shapes.h"
#include "dtensor/Dialect/Compute/IR/Compute.h"

namespace mlir::dtensor {

/// The fallback for an op with no rule. Replicates its operands, runs it whole
/// on every rank in a `local_map`, and returns the values that replace its
/// results.
FailureOr<SmallVector<Value>> runReplicated(Operation *op, MeshAttr mesh,
                                            Shapes &shapes);

/// Runs `op` on the local shards of its operands, in a `local_map` whose
/// results become `resultTypes`.
void runOnShards(Operation *op, TypeRange resultTypes, Shapes &shapes);

/// Replaces `redistribute` by a `local_map` that returns each rank's shard
/// unchanged, so the layout changes with no communication.
void passShardsOn(RedistributeOp redistribute, Shapes &shapes);

/// Rewrites a top-k along a sharded dimension as a top-k of each rank's own
/// top-k, so that only k candidates from each rank are gathered. Returns
/// failure and leaves the IR unchanged if that would not send less data, or if
/// a dynamic size makes it impossible to tell.
LogicalResult splitTopK(compute::TopKOp op, MeshAttr mesh, Shapes &shapes);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_RULES_EXPANSIONS_H

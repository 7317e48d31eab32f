//===- FiniteFactors.h - When a factor distributes over a sum ---*- C++ -*-===//
//
// A multiplication is linear, so the rules let it run on each rank's term of a
// pending sum. In floating point that is wrong if the factor is infinite:
//
//   (2 - 1) * inf = inf      but      2 * inf - 1 * inf = NaN
//
// A huge factor does the same, by making the terms overflow. So the passes that
// choose shardings do it only where interval arithmetic shows that the factor
// is small. That covers masks, most constants, and the weights that a router
// gets from a softmax or a sigmoid, but not a matmul's weights. A factor that
// is NaN gives NaN either way.
//
// In f16, ordinary values overflow: the terms 40,000 and 40,000 are finite, but
// their sum is not. So f16 terms are only copied, unless the graph allows
// rounding terms to f16 (see ReduceType.h).
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_RULES_FINITEFACTORS_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_RULES_FINITEFACTORS_H

#include "Graph.h"
#include "Rules/Rules.h"

namespace mlir::dtensor {

/// Whether running `op` on the terms of a pending sum, as `sharding` would, may
/// lose an infinity or make one that the completed sum would not give. With
/// `trustsFactors`, only terms in f16 count.
bool mayChangeInfinities(Operation *op, const ShardingRule &rule,
                         const OpSharding &sharding,
                         bool trustsFactors = false);

/// The ops of the joint `function` that depend on a tangent. Only their factors
/// are ever trusted, since a gradient that is not finite is of no use anyway.
DenseSet<Operation *> findGradientOps(func::FuncOp function,
                                      JointSignature signature);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_RULES_FINITEFACTORS_H

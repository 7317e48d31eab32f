//===- OpTimes.h - How long sharded ops take --------------------*- C++ -*-===//
//
// Estimates for the ops of a global graph, on the rank that has the most work.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_RULES_OPTIMES_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_RULES_OPTIMES_H

#include "Rules/Resharding.h"

namespace mlir::dtensor {

/// Whether `op` is a matmul, a convolution or an attention.
bool isHeavy(Operation *op);

/// The types that the operands and results of `op` have now.
OpSharding getSharding(Operation *op, const ShardingRule &rule);

/// The time of the heavy `op` if it ran with `sharding`.
double getHeavySeconds(Operation *op, const ShardingRule &rule,
                       const OpSharding &sharding, Shapes &shapes,
                       ReshardPlanner &planner);

/// The time to pack and unpack the shards of `tensor` around a collective.
double getPackingSeconds(Value tensor, Type from, Type to,
                         ReshardPlanner &planner);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_RULES_OPTIMES_H

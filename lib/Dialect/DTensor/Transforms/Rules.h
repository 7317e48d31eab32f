//===- Rules.h - Finding an op's rule and the layouts it allows -*- C++ -*-===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_RULES_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_RULES_H

#include "dtensor/Dialect/DTensor/IR/DTensor.h"
#include "dtensor/Dialect/DTensor/IR/ShardingRule.h"

namespace mlir::dtensor {

/// The rule that `op` states or that can be derived for it.
std::optional<ShardingRule> getShardingRule(Operation *op);

/// From the indexing maps and the body, if `op` is a structured op.
std::optional<ShardingRule> deriveLinalgRule(Operation *op);
/// From the factors of a view, if `op` is one.
std::optional<ShardingRule> deriveTensorRule(Operation *op);

/// The value that leaves a reduction unchanged. An average has none.
TypedAttr getIdentity(Reduction kind, Type elementType);

/// One way to run an op: a placed type for each operand and result of its rule.
struct OpSharding {
  SmallVector<RankedTensorType> operands, results;
  /// The product of the factors' extents on the busiest rank.
  double work = 1;
};

/// Visits the shardings that the operands' own layouts suggest, and those that
/// the non-null `resultHints` do. The most sharded come first.
void forEachSharding(Operation *op, const ShardingRule &rule,
                     ArrayRef<Type> resultHints,
                     function_ref<void(const OpSharding &)> visit);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_RULES_H

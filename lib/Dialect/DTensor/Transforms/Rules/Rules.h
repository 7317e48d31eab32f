//===- Rules.h - An op's rule and the shardings it allows -------*- C++ -*-===//
//
// Finds the sharding rule of an op (see IR/ShardingRule.h), and enumerates the
// ways to run the op that the rule allows.
//
// The enumeration starts from the layouts that the operands already have. For a
// matmul [m, k], [k, n] -> [m, n] on one mesh axis, with operands shard(0) and
// shard(1), the first suggests splitting m and the second suggests splitting n.
// One axis cannot split both, so the candidates are:
//
//   shard(0),  replicate -> shard(0)
//   replicate, shard(1)  -> shard(1)
//   replicate, replicate -> replicate
//
// The caller prices the redistributes that each candidate needs, and picks one.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_RULES_RULES_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_RULES_RULES_H

#include "dtensor/Analysis/Shapes.h"
#include "dtensor/Dialect/DTensor/IR/ShardingRule.h"

namespace mlir::dtensor {

/// The rule that `op` states through ShardingRuleOpInterface, or else the one
/// derived for it, if any.
std::optional<ShardingRule> getShardingRule(Operation *op, Shapes &shapes);

/// Derives the rule of a linalg op from its indexing maps and its body.
std::optional<ShardingRule> deriveLinalgRule(Operation *op, Shapes &shapes);
/// Whether the linalg `op` is linear in the operands `uses`, ignoring a final
/// truncf with the `contract` flag. A final truncf without that flag is the
/// model's own cast, and makes the answer false.
bool isLinearBeforeRounding(Operation *op, ArrayRef<OpOperand *> uses);
/// The same, ignoring every truncf to bf16 or to a wider type.
bool isLinearWithoutRounding(Operation *op, ArrayRef<OpOperand *> uses);
/// Whether `use` may be a partial sum, which its op then rounds and returns
/// still partial. The op that rounds a bf16 matmul's result does so, with or
/// without a bias.
bool roundsTerms(OpOperand &use);
/// Derives the rule of a reshape, a slice or another view in the tensor
/// dialect.
std::optional<ShardingRule> deriveTensorRule(Operation *op, Shapes &shapes);

/// The size of each factor of `rule`. The entry is null for a dynamic factor
/// that is not a whole dimension of any tensor.
SmallVector<AffineExpr> getFactorSizes(Operation *op, const ShardingRule &rule,
                                       Shapes &shapes);

/// Calls `visit` on each operand and result of `op`, with the factors of its
/// dimensions.
void forEachTensor(Operation *op, const ShardingRule &rule,
                   function_ref<void(Value, const ShardingRule::Dims &)> visit);

/// The identity element of a reduction, or null for an average, which has none.
TypedAttr getIdentity(Reduction kind, Type elementType);

/// One way to run an op: a placed type for each operand and result of its rule.
struct OpSharding {
  bool operator==(const OpSharding &) const = default;
  SmallVector<RankedTensorType> operands, results;
  /// How many ranks share the work.
  int64_t parts = 1;
};

/// The index of one of a rule's operands, and a placed type that it could be
/// redistributed to.
using OperandHint = std::pair<size_t, Type>;

/// Calls `visit` on each sharding of `op` that is suggested by the current
/// layouts of its operands, by the non-null `resultHints` or by `operandHints`.
/// Shardings that split a factor come before those that leave it whole.
void forEachSharding(Operation *op, const ShardingRule &rule,
                     ArrayRef<Type> resultHints,
                     function_ref<void(const OpSharding &)> visit,
                     ArrayRef<OperandHint> operandHints = {});

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_RULES_RULES_H

//===- Resharding.h - Costing and inserting redistributes -------*- C++ -*-===//
//
// Applies the planner of Sharding/Planner.h to MLIR types. Also declares the
// rewrites by which propagation and the optimizations change an op's sharding.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_RULES_RESHARDING_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_RULES_RESHARDING_H

#include "Rules/Rules.h"
#include "dtensor/Sharding/Planner.h"
#include "mlir/IR/Builders.h"

namespace mlir::dtensor {

TensorOnMesh getTensorOnMesh(RankedTensorType placed);

/// The single step between two placed types of one tensor, if there is one.
std::optional<Step> identifyStep(Type from, Type to);

/// Whether resharding from `from` to `to` needs no communication.
bool isLocalReshard(Type from, Type to);

/// Runs `planReshard` with a function's cost model, and caches the plans.
class ReshardPlanner {
public:
  /// Fails if the `dtensor.cost_model` in force does not suit the mesh.
  static FailureOr<ReshardPlanner> create(Operation *function, Shapes &shapes);

  /// The cheapest plan between `from` and `to`, which are placed types of
  /// `tensor`. `tensor` supplies the typical value of each `?`. Returns null if
  /// the memory limit rules out every route.
  const ReshardPlan *plan(Value tensor, Type from, Type to);
  /// The cost of that plan. It is zero only if the types are equal, and huge if
  /// there is no plan.
  double seconds(Value tensor, Type from, Type to);
  /// The cost of completing the reductions that are pending in `placed`.
  double secondsToReduce(Value tensor, Type placed);
  /// The bytes of the largest shard of `tensor` under `placed`, at the typical
  /// sizes.
  double getShardBytes(Value tensor, Type placed);
  const CostModel &getModel() const { return model; }

private:
  ReshardPlanner(Operation *function, Shapes &shapes, CostModel model)
      : function(function), shapes(&shapes), model(std::move(model)) {}

  Operation *function;
  Shapes *shapes;
  CostModel model;
  /// Keyed by the source type, the target type and the typical shape.
  DenseMap<std::tuple<Type, Type, Type>, std::unique_ptr<ReshardPlan>> plans;
};

/// The redistribute that is the only user of `value`, or null.
RedistributeOp getOnlyRedistribute(Value value);

/// Whether `redistribute` only completes pending reductions, as an all-reduce
/// or a reduce-scatter does.
bool isReduction(RedistributeOp redistribute);

/// Marks an op whose sharding later passes must not change, for one of two
/// reasons. After --dtensor-keep-rows-local, a tensor with a replicated layout
/// may differ between ranks in rows that are never read. And the result of an
/// attention with dropout depends on its sharding; see AttentionShards.h.
inline constexpr StringLiteral pinnedAttrName = "pinned";
inline bool isPinned(Operation *op) { return op->hasAttr(pinnedAttrName); }

/// Whether a sum or an average is pending in `placed`.
bool hasPendingSum(Type placed);

/// `placed` once its pending reductions are complete.
RankedTensorType getReducedType(Type placed);

/// If `value` is an empty tensor, or a fill that is valid in the layout of
/// `type`, builds it again with that type, which needs no communication.
/// Returns null otherwise.
Value rematerialize(OpBuilder &builder, Value value, RankedTensorType type,
                    Shapes &shapes);

/// Changes `op` to run with `sharding`. It inserts redistributes before and
/// after the op, so that its producers and users keep their types, and returns
/// those after it.
SmallVector<RedistributeOp> reshard(Operation *op, const ShardingRule &rule,
                                    const OpSharding &sharding, Shapes &shapes);

/// If every user of `op` is a redistribute that only slices, changes the op to
/// compute just those slices, provided that its operands then only need slicing
/// too. This is how layouts travel from users back to producers.
void hoistSlices(Operation *op, Shapes &shapes);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_RULES_RESHARDING_H

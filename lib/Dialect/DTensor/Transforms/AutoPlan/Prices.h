//===- Prices.h - The time and memory of a step -----------------*- C++ -*-===//
//
// What each op and each change of layout adds to a step, forward and backward.
//
// The backward is not looked at. An op's backward is split as the op is, so
// each operand gets its gradient in a layout that follows from the op's
// sharding. For a column-wise matmul, that is:
//
//   tensor    value       gradient
//   input     replicate   partial(sum)
//   weight    shard(0)    shard(0)
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTOPLAN_PRICES_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTOPLAN_PRICES_H

#include "AutoPlan/Excerpt.h"
#include "Rules/Resharding.h"

namespace mlir::dtensor {

/// Estimates for the rank that has the most work.
struct StepCost {
  StepCost &operator+=(StepCost other) {
    seconds += other.seconds;
    bytes += other.bytes;
    return *this;
  }

  double seconds = 0, bytes = 0;
};

/// The placed types in which an op takes or gives a tensor and its gradient.
struct Port {
  bool operator==(const Port &) const = default;
  RankedTensorType value, gradient;
};

/// The port of a result of the type `placed`.
Port getResultPort(RankedTensorType placed);
/// The port of each operand of an op that runs with `sharding`.
SmallVector<Port> getOperandPorts(const OpSharding &sharding);

/// Prices the ops of a copy of an excerpt, whose boundaries have been inserted.
class Pricer {
public:
  Pricer(const Excerpt &excerpt, func::FuncOp function, Shapes &shapes,
         ReshardPlanner &planner);

  StepCost priceOp(Operation *op, const ShardingRule &rule,
                   const OpSharding &sharding);
  StepCost priceArgument(BlockArgument argument, Type placed);
  /// The memory of a result that the caller keeps.
  StepCost priceResult(Value result, Type placed);
  /// The time to redistribute `value`, wherever the graph computes it.
  double priceMove(Value value, Type from, Type to) {
    // The backward gathers a parameter again, and does not keep it.
    return (excerpt.hasBackward && parameters.contains(value) ? 2 : 1) *
           price(value, from, to, matmulOperands.contains(value));
  }
  /// The same for its gradient. That is 0 if it has none.
  double priceGradientMove(Value value, Type from, Type to) {
    return hasGradient(value) ? price(value, from, to, true) : 0;
  }
  bool hasGradient(Value value) const { return trained.contains(value); }

  /// Prices tensor parallelism as Megatron has it, where no matrix is moved and
  /// there is no all-to-all. Rows need no packing there, since
  /// --dtensor-shard-sequences flattens them.
  bool isTensorParallel = false;

private:
  double price(Value value, Type from, Type to, bool mayHideGathers);

  const Excerpt &excerpt;
  Shapes &shapes;
  ReshardPlanner &planner;
  DenseSet<Value> trained;
  DenseMap<Value, double> repeats;
  DenseSet<Value> parameters, matmulOperands;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_AUTOPLAN_PRICES_H

//===- WeightGraph.h - Sharded weights before propagation -------*- C++ -*-===//
//
// Before propagation, only the arguments and the plan's boundaries have
// layouts. This file finds the parameters that are sharded and the values that
// are computed from them, and changes those few layouts.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_WEIGHTS_WEIGHTGRAPH_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_WEIGHTS_WEIGHTGRAPH_H

#include "Rules/Rules.h"

namespace mlir::dtensor {

/// The redistributes that `repeatKeyHeads` has put between the parameters and
/// the rest of the graph.
struct Repeats {
  /// Those that give a weight with repeated heads.
  SmallVector<RedistributeOp> weights;
  /// Those that take the gradient of such a weight.
  SmallVector<RedistributeOp> gradients;
};

class WeightGraph {
public:
  explicit WeightGraph(func::FuncOp function, const Repeats &repeats = {});

  /// The sharded parameters that the function only reads, and the weights of
  /// `Repeats`. Each has its placed type.
  const llvm::MapVector<Value, RankedTensorType> &getWeights() const {
    return weights;
  }
  /// Whether `value` is computed from a weight. Any other value can be sliced
  /// to suit the ops that take it.
  bool isDerived(Value value) const { return derived.contains(value); }
  /// Whether `value` depends on an argument that is no parameter, and whether
  /// it depends on a tangent.
  bool isActivation(Value value) const { return activations.contains(value); }
  bool isGradient(Value value) const { return gradients.contains(value); }
  /// Whether `op` is one of `Repeats`.
  bool isMove(Operation *op) const { return moves.contains(op); }

  /// The sharding rule of `op`, or null.
  const ShardingRule *getRule(Operation *op);

  func::FuncOp function;
  MeshAttr mesh;
  Shapes shapes;

private:
  DenseSet<Operation *> moves;
  llvm::MapVector<Value, RankedTensorType> weights;
  DenseSet<Value> derived, activations, gradients;
  DenseMap<Operation *, std::unique_ptr<ShardingRule>> rules;
};

/// The placed type in which `argument` arrives, which is replicated by default.
RankedTensorType getArrivingType(BlockArgument argument);

/// Whether `op` passes its operand on, and at most changes its layout.
bool isPassThrough(Operation *op);

/// Whether `op` is a `from_local` of local shards that did not just leave the
/// same global type. It may then give them any meaning.
bool reinterpretsShards(Operation *op);

/// Sets the type of `value`, and that of its local shards.
void setGlobalType(Value value, RankedTensorType type);

/// Builds the redistribute of the parameter `weight`, or of a tensor that is
/// made from it, to `type`.
RedistributeOp moveWeight(OpBuilder &builder, Value weight, Value input,
                          RankedTensorType type, StringRef purpose);

/// `placed` without the layout in its type, so that any op can take it.
Value hideLayout(OpBuilder &builder, Value placed);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_WEIGHTS_WEIGHTGRAPH_H

//===- Graph.h - Helpers for passes over a global graph ---------*- C++ -*-===//
//
// A global graph is a function written for one device, with global shapes,
// before it is partitioned. These are the preconditions that its passes check,
// and the small helpers that they share.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_GRAPH_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_GRAPH_H

#include "dtensor/Analysis/Shapes.h"

namespace mlir::dtensor {

/// Whether `function` is an entry point that is not yet partitioned.
bool isGlobalGraph(func::FuncOp function);

/// Checks that `function` has no op of the collective dialect outside a
/// `local_map`.
LogicalResult verifyNoCollectives(func::FuncOp function);

/// Checks that `op`, which works on global tensors, neither takes nor returns a
/// local shard.
LogicalResult verifyNoShards(Operation *op);

/// Finds the mesh of `function` and records it in `dtensor.mesh`. Emits an
/// error unless the function is one block and all its layouts are on one mesh,
/// which must be `planned` if that is not null.
FailureOr<MeshAttr> resolveMesh(func::FuncOp function, MeshAttr planned = {});

/// Checks that propagation has given every tensor of `function` a layout. It
/// also runs `verifyShapes`.
LogicalResult verifyPlaced(func::FuncOp function, Shapes &shapes);

/// Checks that every `?` of a global tensor is an expression of the function's
/// sizes.
LogicalResult verifyShapes(func::FuncOp function, Shapes &shapes);

/// The parts of a joint graph's signature. Its arguments are the primals (the
/// forward's inputs), the tangents, and then the sizes. Its results are the
/// forward's outputs and then the gradients.
struct JointSignature {
  MutableArrayRef<BlockArgument> getTangents(func::FuncOp function) const {
    return function.getArguments().slice(numPrimals, numTangents);
  }

  unsigned numPrimals;
  unsigned numTangents;
  unsigned numOutputs;
};

/// Returns the parts of the signature of `function`. Emits an error if they are
/// out of order, or if a tangent or a gradient does not match the tensor that
/// it belongs to.
FailureOr<JointSignature> getJointSignature(func::FuncOp function);

/// Sets the function's type from its arguments and what it returns.
void updateSignature(func::FuncOp function);

RankedTensorType getReplicatedType(Type type, MeshAttr mesh);

/// Converts a plan's `placements`, whose negative dimensions count from the
/// last, to a layout. They must be valid for `type`; see `explainMisfit`.
Layout resolvePlacements(ArrayRef<Placement> placements, RankedTensorType type);

/// For messages: the placements of a placed tensor.
std::string describeLayout(Type placed);

/// The operands of `op`, and the values that its regions use from above.
SetVector<Value> getInputs(Operation *op);

/// The operand that holds the global tensor behind `use`: that of the
/// `to_local` which it reads, if any, or else `use` itself.
OpOperand &skipToLocal(OpOperand &use);

/// Whether `value` is an empty or a filled tensor, which can be made again in
/// any shape or layout.
bool isBlank(Value value);

/// Whether `value` is a `linalg.fill` of zeros.
bool isZeroFill(Value value);

/// Whether `op`, or any op within it, takes or returns a tensor.
bool touchesTensors(Operation *op);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_GRAPH_H

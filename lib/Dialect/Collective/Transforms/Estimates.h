//===- Estimates.h - The time and memory of a per-rank program --*- C++ -*-===//
//
// The estimates on which bucketing, chunking and overlapping base their
// decisions. Each rank compiles on its own, and all must decide alike. So
// nothing here looks into a `collective.local` or depends on a rank's
// coordinates.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_COLLECTIVE_TRANSFORMS_ESTIMATES_H
#define DTENSOR_LIB_DIALECT_COLLECTIVE_TRANSFORMS_ESTIMATES_H

#include "dtensor/Analysis/BufferBounds.h"
#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Sharding/CostModel.h"

namespace mlir::collective {

/// Whether `function` is the same on all ranks, so that the scheduling passes
/// may change its collectives.
bool isUniform(func::FuncOp function);

/// If `start` is a collective on tensors whose only user is a wait in the same
/// block, returns that wait, and otherwise null.
WaitOp getOnlyWait(Operation *start);

/// Whether `op` is a matmul or an op of the compute dialect. All other ops are
/// "light": they take little time, and fusion will merge them into their users.
bool isHeavy(Operation *op);

/// The operands of `op`, and the values that its regions use from above.
SmallVector<Value> getValuesUsed(Operation *op);

using dtensor::Delay;

/// Estimates at the typical sizes. They use the function's cost model, and the
/// target's defaults for what that leaves out.
class Estimates {
public:
  /// Fails if the `dtensor.cost_model` in force does not suit the mesh.
  static FailureOr<Estimates> create(func::FuncOp function, bool isForGpu);

  const dtensor::CostModel &getModel() const { return model; }
  bool canOverlap() const { return model.overlaps; }
  double getMemoryBudget() const {
    return static_cast<double>(model.scheduleMemory);
  }

  Delay getDelay(StartOpInterface start);
  /// The time of a heavy op, or zero for a light one.
  double getSeconds(Operation *op);
  double getCopySeconds(double bytes) const {
    return model.getMemorySeconds(2 * bytes);
  }
  /// The bytes of `tensor` on the rank where it is largest. A size that is
  /// known only inside a `collective.local` counts as 1.
  double getBytes(Value tensor);

  /// The temporary that `value` is, or is a view of. Returns null for values
  /// whose lifetime scheduling cannot extend, such as arguments, constants and
  /// results.
  Value getTemporary(Value value);
  /// Like `getBytes`, but infinite if a size is known only inside a
  /// `collective.local`.
  double getMostBytes(Value tensor);

private:
  Estimates(func::FuncOp function, dtensor::CostModel model);
  double getExtent(Value tensor, int64_t dim);
  double getElements(Value tensor);
  double countFlops(Operation *op);

  /// It is on the heap, since `bounds` refers to it and this object may move.
  std::unique_ptr<dtensor::Shapes> shapes;
  dtensor::BufferBounds bounds;
  dtensor::CostModel model;
  /// The function's results. They live until it returns, however its ops are
  /// ordered.
  DenseSet<Value> results;
};

/// Tracks the bytes of the temporaries that a set of postponed ops read or
/// write. That is the most by which postponing them can raise the peak memory.
class HeldMemory {
public:
  explicit HeldMemory(Estimates &estimates) : estimates(&estimates) {}

  /// Adds `op` to the set. Returns failure and leaves the set unchanged if that
  /// would exceed the memory budget.
  LogicalResult hold(Operation *op);
  void release(Operation *op);

private:
  SmallVector<Value> findTemporaries(Operation *op);

  Estimates *estimates;
  DenseMap<Value, unsigned> holders;
  double bytes = 0;
};

} // namespace mlir::collective

#endif // DTENSOR_LIB_DIALECT_COLLECTIVE_TRANSFORMS_ESTIMATES_H

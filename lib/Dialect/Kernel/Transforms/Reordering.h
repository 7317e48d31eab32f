//===- Reordering.h - Which ops on buffers may change places ----*- C++ -*-===//
//
// For passes that bring ops together before memory is planned, when buffers of
// different allocations do not overlap.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_KERNEL_TRANSFORMS_REORDERING_H
#define DTENSOR_LIB_DIALECT_KERNEL_TRANSFORMS_REORDERING_H

#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace mlir::dtensor {

/// The allocation or argument that `buffer` is a view of.
Value getAllocation(Value buffer);

/// Whether `op` touches no element: it is an allocation, a view or arithmetic.
bool isBookkeeping(Operation *op);

/// Collectives and their waits stay where they were scheduled.
bool mayBePassed(Operation *op);

/// As `isBeforeInBlock`, in time linear in the ops' distance. That one takes
/// time linear in the block once any op has moved.
bool comesBefore(Operation *a, Operation *b);

/// The allocations that some ops touch.
class Footprint {
public:
  Footprint() = default;
  explicit Footprint(Operation *op) { add(op); }

  void add(Operation *root);
  /// Whether `op` may write what these ops touch, or they what it does.
  bool conflictsWith(Operation *op) const;

private:
  llvm::SmallDenseMap<Value, bool> isWritten;
};

/// The fills of outputs of `op` that run right before it.
SmallVector<linalg::GenericOp> findFills(Operation *op);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_KERNEL_TRANSFORMS_REORDERING_H

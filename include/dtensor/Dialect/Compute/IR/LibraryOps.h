//===- LibraryOps.h - Ops that a library runs on strides --------*- C++ -*-===//
//
// Attention and grouped products become calls that take a stride for each
// dimension, so an operand may be stored in another order than the op's
// description gives. Its storage map goes from the described dimensions to the
// stored ones: with (d0, d1, d2) -> (d0, d2, d1), a tensor<3x8x4xf32> stands
// for three 4 x 8 matrices.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_DIALECT_COMPUTE_IR_LIBRARYOPS_H
#define DTENSOR_DIALECT_COMPUTE_IR_LIBRARYOPS_H

#include "dtensor/Dialect/Compute/IR/Compute.h"

namespace mlir::compute {

inline bool isLibraryOp(Operation *op) {
  return isa<GroupedMatmulOp, AttentionOp, AttentionBackwardOp>(op);
}

AffineMap getStorageMap(OpOperand &operand);
void setStorageMap(OpOperand &operand, AffineMap map);

/// Whether libraries take `operand` in the order of the permutation `map`.
bool canBeStoredAs(OpOperand &operand, AffineMap map);

/// Reorders what is given for each stored dimension of `operand`.
template <typename T>
SmallVector<T> toDescribedOrder(OpOperand &operand, ArrayRef<T> stored) {
  if (stored.empty())
    return {};
  return applyPermutationMap(inversePermutation(getStorageMap(operand)),
                             stored);
}

/// The mask of an attention or of its backward, or null.
OpOperand *getMask(Operation *attention);

/// Whether `op` groups the rows of its result, not the terms of its sums.
bool groupsRows(GroupedMatmulOp op);

/// The type in which sums of `element` are kept.
Type getWideType(Type element);

} // namespace mlir::compute

#endif // DTENSOR_DIALECT_COMPUTE_IR_LIBRARYOPS_H

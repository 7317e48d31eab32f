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

inline bool isAttention(Operation *op) {
  return isa<AttentionOp, AttentionBackwardOp>(op);
}

/// All that an attention and its backward have in common beside their dense
/// operands. A value is null if the op lacks that operand.
struct AttentionOptions {
  double scale = 1, dropout = 0;
  bool isCausal = false;
  int64_t window = 0;
  Value mask, offset, offsets, lengths, seed;
};

AttentionOptions getAttentionOptions(Operation *attention);
/// An op with storage maps must keep its set of operands.
void setAttentionOptions(Operation *attention, const AttentionOptions &options);

/// The position of the first optional input, which is the mask if there is one.
unsigned countRequiredInputs(Operation *attention);

/// Whether `op` groups the rows of its result, not the terms of its sums.
bool groupsRows(GroupedMatmulOp op);

/// The type in which sums of `element` are kept.
Type getWideType(Type element);

} // namespace mlir::compute

#endif // DTENSOR_DIALECT_COMPUTE_IR_LIBRARYOPS_H

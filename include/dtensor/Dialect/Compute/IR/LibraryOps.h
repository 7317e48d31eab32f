//===- LibraryOps.h - Ops that become library calls -------------*- C++ -*-===//
//
// Attention and grouped matmuls become library calls that take a stride for
// each dimension. An operand can therefore be stored with its dimensions in
// another order than the op's documentation describes. Its storage map goes
// from the described dimensions to the stored ones: with (d0, d1, d2) -> (d0,
// d2, d1), a tensor<3x8x4xf32> stands for three 4 x 8 matrices.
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

/// Whether the libraries can read `operand` when it is stored in the order that
/// the permutation `map` gives.
bool canBeStoredAs(OpOperand &operand, AffineMap map);

/// Permutes `stored`, which has an entry (such as a size) for each stored
/// dimension of `operand`, into the order that the op's documentation
/// describes.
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

/// The attributes and optional operands that attention and its backward share.
/// A value is null if the op lacks that operand.
struct AttentionOptions {
  double scale = 1, dropout = 0;
  bool isCausal = false;
  int64_t window = 0;
  Value mask, offset, offsets, lengths, seed;
};

AttentionOptions getAttentionOptions(Operation *attention);
/// If the op has storage maps, `options` must have the same optional operands
/// as the op, because there is one map for each operand.
void setAttentionOptions(Operation *attention, const AttentionOptions &options);

/// The number of inputs that are always present. The optional inputs follow
/// them, starting with the mask.
unsigned countRequiredInputs(Operation *attention);

/// Whether `op` groups the rows of its result (`m`), as opposed to the
/// reduction dimension (`k`).
bool groupsRows(GroupedMatmulOp op);

/// The three tensors that a convolution relates, whichever of them it computes.
struct ConvolutionOperands {
  explicit ConvolutionOperands(ConvolutionOp op);
  /// In all three, the spatial dimensions start here.
  static constexpr unsigned firstSpatialDim = 3;
  /// The storage map that puts the spatial dimensions of `operand` before its
  /// channels. In an image or an output, those include the groups.
  AffineMap getChannelsLastMap(OpOperand &operand) const;

  OpOperand &image, &weight, &output;
};

/// The accumulation type of `element`: f32 for bf16 and f16, and otherwise
/// `element` itself.
Type getWideType(Type element);

} // namespace mlir::compute

#endif // DTENSOR_DIALECT_COMPUTE_IR_LIBRARYOPS_H

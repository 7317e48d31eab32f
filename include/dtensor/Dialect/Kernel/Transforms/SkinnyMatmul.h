//===- SkinnyMatmul.h - The loops of a matmul that decodes ------*- C++ -*-===//
//
// Sorts the loops of a matmul into tokens, columns and depth. A grouped matmul
// is seen alike: its rows are the tokens, and one more loop picks the weights
// of a row's group.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_DIALECT_KERNEL_TRANSFORMS_SKINNYMATMUL_H
#define DTENSOR_DIALECT_KERNEL_TRANSFORMS_SKINNYMATMUL_H

#include "dtensor/Dialect/Compute/IR/Compute.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace mlir::dtensor {

/// With more tokens, cuBLASLt is faster, since each block of a skinny kernel
/// reads all the activations.
inline constexpr int64_t maxSkinnyTokens = 16;

using Dims = SmallVector<unsigned, 4>;

/// For each operand of a generic or of a matmul that groups its rows, the map
/// from the op's loops to that operand's indices.
SmallVector<AffineMap> getLoopMaps(Operation *op);

/// Whether `op` is on tensors, and indexes them only by distinct loops and 0.
bool hasPlainMaps(linalg::GenericOp op);

/// The scalar that the init of a generic's `result` is filled with, or null.
Value getInitial(OpResult result);

/// A matmul of bf16 or f16 with no batch loop, seen as activations times
/// weights. Loops that run once are in none of the lists.
struct SkinnyMatmul {
  /// The loop of a grouped matmul that counts its groups.
  static constexpr unsigned groupLoop = 3;

  /// Takes input number `side` as the activations.
  static std::optional<SkinnyMatmul> match(linalg::GenericOp op, unsigned side);
  /// `op` may be on buffers.
  static std::optional<SkinnyMatmul> match(compute::GroupedMatmulOp op);
  /// Records on the op which input has the weights, and whether they are
  /// constant, which means that no op of the program writes them.
  void mark(bool areWeightsConstant) const;
  /// Matches an op as `mark` has left it. Without marks, the second input has
  /// the weights.
  static std::optional<SkinnyMatmul> matchMarked(Operation *op);
  bool hasConstantWeights() const;
  bool startsFromZero() const;
  /// Whether both read the same activations in the same way, and in the same
  /// groups.
  bool sharesActivationsWith(const SkinnyMatmul &other) const;

  Operation *op = nullptr;
  OpOperand *activations = nullptr, *weights = nullptr;
  /// Null unless the matmul is grouped.
  OpOperand *bounds = nullptr;
  /// The tensor or the buffer that gets the sums.
  Value result;
  AffineMap weightsMap, resultMap;
  SmallVector<int64_t> extents;
  /// The token and depth loops are in the order of the activations' dimensions,
  /// and the column loops in that of the weights'.
  Dims tokenLoops, depthLoops, columnLoops;
  /// The dimensions of the activations that those loops index.
  Dims tokenDims, depthDims;
};

} // namespace mlir::dtensor

#endif // DTENSOR_DIALECT_KERNEL_TRANSFORMS_SKINNYMATMUL_H

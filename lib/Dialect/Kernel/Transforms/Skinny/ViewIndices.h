//===- ViewIndices.h - Following an index through a view --------*- C++ -*-===//
//
// The indices are affine in the coordinates of a box, each of which starts at
// 0. The box's sizes bound them, which tells on which side of an inserted
// slice's edge they lie.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_KERNEL_TRANSFORMS_SKINNY_VIEWINDICES_H
#define DTENSOR_LIB_DIALECT_KERNEL_TRANSFORMS_SKINNY_VIEWINDICES_H

#include "mlir/IR/AffineExpr.h"
#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/Value.h"

namespace mlir::dtensor {

using Indices = SmallVector<AffineExpr>;

inline ArrayRef<int64_t> getShape(Value tensor) {
  return cast<ShapedType>(tensor.getType()).getShape();
}

/// Whether `op`, which may be null, is a reshape or an `extract_slice`.
bool isPlainView(Operation *op);

/// The quotient and the remainder of `index`. Terms that are multiples of
/// `size` come out, so that `(8 * i + j) / 8` is `i` if `j` is below 8.
std::pair<AffineExpr, AffineExpr> divideIndex(AffineExpr index, int64_t size,
                                              ArrayRef<int64_t> box);

/// Divides a box before the coordinate `at` of dimension `dim`.
struct Cut {
  unsigned dim;
  int64_t at;
};

/// Returns the operand that holds the elements at `indices` of the result of
/// `view`, and updates `indices` to theirs in that operand. `box` has the sizes
/// of the box. If the elements come from both operands of an `insert_slice`,
/// returns null, and sets `cut` if one would separate them.
Value followView(Operation *view, Indices &indices, ArrayRef<int64_t> box,
                 std::optional<Cut> &cut);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_KERNEL_TRANSFORMS_SKINNY_VIEWINDICES_H

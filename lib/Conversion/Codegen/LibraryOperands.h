//===- LibraryOperands.h - Buffers as libraries take them -------*- C++ -*-===//

#ifndef DTENSOR_LIB_CONVERSION_CODEGEN_LIBRARYOPERANDS_H
#define DTENSOR_LIB_CONVERSION_CODEGEN_LIBRARYOPERANDS_H

#include "Codegen/Views.h"

namespace mlir::dtensor {

/// The compile-time counterpart of DTensorMatrices in ProgramABI.h.
struct Matrices {
  Value pointer;
  Size batchStride, rowStride, columnStride;
};

/// The compile-time counterpart of DTensorGemm in ProgramABI.h.
struct Gemm {
  Type inputType, resultType;
  bool accumulate = true;
  Size batch, m, n, k;
  Matrices a, b, c;
};

constexpr StringLiteral badBoundsMessage =
    "the offsets of a grouped matmul decrease or are out of range";

/// Describes the last two dimensions of `view` as matrices. One of the two must
/// have a stride of 1.
Matrices asMatrices(const View &view);

/// Returns the view of each operand of attention or of a grouped matmul, with
/// its dimensions in the order that the op's documentation describes. A scalar
/// operand gets an empty view. Fails with a message if a last stride is not 1.
FailureOr<SmallVector<View, 0>>
getDescribedViews(Operation *op, function_ref<View(Value memref)> getView);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_CODEGEN_LIBRARYOPERANDS_H

//===- Matmul.h - Finding a GEMM in a loop nest -----------------*- C++ -*-===//
//
// A contraction may have any number of batch, row, column and reduction loops.
// One of each kind goes to the GEMM library, and the rest run around the call.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_OUTLINE_MATMUL_H
#define DTENSOR_LIB_CONVERSION_OUTLINE_MATMUL_H

#include "Codegen/LibraryOperands.h"
#include "Codegen/LoopNest.h"

namespace mlir::dtensor {

struct Matmul {
  /// `nest` must come from a multiply-add whose maps are projected
  /// permutations. Returns nullopt if no library takes its strides, or if it is
  /// too small to be worth a call.
  static std::optional<Matmul> match(const LoopNest &nest);

  /// The call for one position of `outerLoops`.
  Gemm at(CodeBuilder &builder, const Position &position) const;

  Gemm gemm;
  /// The loops that run around the call. Their strides are for c, a and b.
  SmallVector<Loop, 2> outerLoops;
  /// Whether one call does the whole reduction, so that no outer loop reduces.
  bool reducesAtOnce = true;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_OUTLINE_MATMUL_H

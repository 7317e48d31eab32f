//===- SkinnyExperts.h - Grouped matmuls that decode ------------*- C++ -*-===//
//
// --dtensor-form-skinny-matmuls marks the grouped matmuls that may have only a
// few rows, and outlining generates a kernel for those.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_DIALECT_KERNEL_TRANSFORMS_SKINNYEXPERTS_H
#define DTENSOR_DIALECT_KERNEL_TRANSFORMS_SKINNYEXPERTS_H

#include "dtensor/Dialect/Compute/IR/Compute.h"

namespace mlir::dtensor {

class Shapes;

struct SkinnyExperts {
  /// A block reads its weights again for each so many rows of its group. With
  /// 16, the kernel would spill registers.
  static constexpr int64_t rowsPerPass = 8;

  /// Sets `kernel.skinny_rows` on `op`, unless the library is always faster.
  static void mark(compute::GroupedMatmulOp op, Shapes &shapes,
                   bool areWeightsConstant);
  /// Reads what `mark` has set. Marks on an op that the kernel cannot compute
  /// are ignored.
  static std::optional<SkinnyExperts> get(compute::GroupedMatmulOp op);

  /// With more rows, the op calls the library.
  int64_t maxRows;
  /// Whether no op of the program writes the weights.
  bool areWeightsConstant;
};

} // namespace mlir::dtensor

#endif // DTENSOR_DIALECT_KERNEL_TRANSFORMS_SKINNYEXPERTS_H

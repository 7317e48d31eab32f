//===- SkinnyExperts.h - Grouped matmuls that decode ------------*- C++ -*-===//
//
// When a grouped matmul has few enough rows for a generated kernel. If that
// depends on the sizes, --dtensor-form-skinny-matmuls leaves a mark on the op,
// and the host chooses.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_DIALECT_KERNEL_TRANSFORMS_SKINNYEXPERTS_H
#define DTENSOR_DIALECT_KERNEL_TRANSFORMS_SKINNYEXPERTS_H

#include "dtensor/Dialect/Kernel/Transforms/SkinnyMatmul.h"

namespace mlir::dtensor {

class Shapes;

struct SkinnyExperts {
  /// A block reads its weights again for each so many rows of its group. With
  /// 16, the kernel would spill registers.
  static constexpr int64_t rowsPerPass = 8;

  /// With more rows, the library is faster than the kernel.
  static int64_t getMaxRows(const SkinnyMatmul &matmul, Shapes &shapes);
  /// Sets `kernel.skinny_rows` on the op, unless the library is always faster.
  static void mark(const SkinnyMatmul &matmul, Shapes &shapes,
                   bool areWeightsConstant);
  /// Reads the limit on the rows that `mark` has set.
  static std::optional<int64_t> getMarkedRows(Operation *op);
};

} // namespace mlir::dtensor

#endif // DTENSOR_DIALECT_KERNEL_TRANSFORMS_SKINNYEXPERTS_H

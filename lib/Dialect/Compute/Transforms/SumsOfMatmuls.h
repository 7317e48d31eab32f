//===- SumsOfMatmuls.h - Matmuls that share one accumulator -----*- C++ -*-===//

#ifndef DTENSOR_LIB_DIALECT_COMPUTE_TRANSFORMS_SUMSOFMATMULS_H
#define DTENSOR_LIB_DIALECT_COMPUTE_TRANSFORMS_SUMSOFMATMULS_H

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::dtensor {

/// Rewrites `a @ b + c @ d` so that the second matmul accumulates into the
/// result of the first, if neither has another user.
/// With `foldsRounded`, so do matmuls whose results are rounded first. Sums
/// that are then padded accumulate in the padded tensor.
void foldSumsOfMatmuls(func::FuncOp function, bool foldsRounded);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_COMPUTE_TRANSFORMS_SUMSOFMATMULS_H

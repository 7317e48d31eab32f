//===- SumsOfProducts.h - Products that share one result --------*- C++ -*-===//

#ifndef DTENSOR_LIB_DIALECT_COMPUTE_TRANSFORMS_SUMSOFPRODUCTS_H
#define DTENSOR_LIB_DIALECT_COMPUTE_TRANSFORMS_SUMSOFPRODUCTS_H

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::dtensor {

/// Lets matrix products that are only summed accumulate into one tensor.
void foldSumsOfProducts(func::FuncOp function);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_COMPUTE_TRANSFORMS_SUMSOFPRODUCTS_H

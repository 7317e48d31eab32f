//===- Propagate.h - Giving every tensor a layout ---------------*- C++ -*-===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_PROPAGATION_PROPAGATE_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_PROPAGATION_PROPAGATE_H

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::dtensor {

/// Runs --dtensor-propagate on the global graph `function`.
LogicalResult propagate(func::FuncOp function);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_PROPAGATION_PROPAGATE_H

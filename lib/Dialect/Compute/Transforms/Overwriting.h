//===- Overwriting.h - Ops that may write over what they read ---*- C++ -*-===//

#ifndef DTENSOR_LIB_DIALECT_COMPUTE_TRANSFORMS_OVERWRITING_H
#define DTENSOR_LIB_DIALECT_COMPUTE_TRANSFORMS_OVERWRITING_H

#include "mlir/IR/Operation.h"

namespace mlir::dtensor {

/// Whether `op` reads each element of `old` only in the iteration that writes
/// the same element of `next`, so that the two can share an address. Both must
/// be allocations or arguments, not views.
bool updatesEachElement(Operation *op, Value old, Value next);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_COMPUTE_TRANSFORMS_OVERWRITING_H

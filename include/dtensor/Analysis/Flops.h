//===- Flops.h - Counting the arithmetic of a matmul ------------*- C++ -*-===//

#ifndef DTENSOR_ANALYSIS_FLOPS_H
#define DTENSOR_ANALYSIS_FLOPS_H

#include "mlir/IR/Operation.h"

namespace mlir::dtensor {

/// The arithmetic operations of a linalg op, a grouped matmul, a convolution or
/// an attention, and 0 for any other op. `getExtent` gives the size to assume
/// for a dimension of an operand.
double countFlops(Operation *op,
                  function_ref<double(Value, int64_t)> getExtent);

} // namespace mlir::dtensor

#endif // DTENSOR_ANALYSIS_FLOPS_H

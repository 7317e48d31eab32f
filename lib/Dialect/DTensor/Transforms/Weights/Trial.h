//===- Trial.h - Pricing a rewrite by propagating a copy --------*- C++ -*-===//
//
// What a layout of the weights costs shows only once propagation has placed
// every redistribute. So each rewrite is tried on a copy of the function.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_WEIGHTS_TRIAL_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_WEIGHTS_TRIAL_H

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::dtensor {

struct Trial {
  /// Whether a caller could not tell the two graphs apart.
  bool looksLike(const Trial &other) const {
    return results == other.results && numWarnings == other.numWarnings;
  }

  /// The estimated time of the matmuls, attention and redistributes.
  double seconds = 0;
  /// The types of the results, but for those whose layouts the caller leaves to
  /// the compiler.
  SmallVector<Type> results;
  unsigned numWarnings = 0;
};

/// Applies `rewrite` to a copy of `function`, and propagates it. Returns
/// nothing if either fails, and emits no diagnostic. `rewrite` gets a function
/// that has a mesh, and whose shapes and rules are valid.
std::optional<Trial>
runTrial(func::FuncOp function,
         function_ref<LogicalResult(func::FuncOp)> rewrite);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_WEIGHTS_TRIAL_H

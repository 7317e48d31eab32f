//===- Propagate.h - Giving every tensor a layout ---------------*- C++ -*-===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_PROPAGATION_PROPAGATE_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_PROPAGATION_PROPAGATE_H

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::dtensor {

class ReshardPlanner;
class Shapes;

/// What --dtensor-propagate-regions adds to propagation.
struct RegionOptions {
  /// Replaces a `flow.run`, whose operands are placed, by ops that are still to
  /// be placed.
  function_ref<LogicalResult(Operation *, Shapes &, ReshardPlanner &)> expand;
  /// Whether the result may be dropped, so that there must be no remarks on it.
  bool isTrial = false;
};

/// Runs --dtensor-propagate on the global graph `function`.
LogicalResult propagate(func::FuncOp function, RegionOptions regions = {});

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_PROPAGATION_PROPAGATE_H

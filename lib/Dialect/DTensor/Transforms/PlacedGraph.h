//===- PlacedGraph.h - The start of a pass after propagation ----*- C++ -*-===//

#ifndef DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_PLACEDGRAPH_H
#define DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_PLACEDGRAPH_H

#include "Graph.h"
#include "Rules/Resharding.h"

namespace mlir::dtensor {

/// If `function` is a global graph, checks that all its tensors have layouts,
/// and calls `rewrite` with its shapes and a planner for its cost model.
inline LogicalResult rewritePlacedGraph(
    func::FuncOp function,
    function_ref<LogicalResult(Shapes &, ReshardPlanner &)> rewrite) {
  if (!isGlobalGraph(function))
    return success();
  Shapes shapes(function);
  if (failed(verifyPlaced(function, shapes)))
    return failure();
  FailureOr<ReshardPlanner> planner = ReshardPlanner::create(function, shapes);
  return failed(planner) ? failure() : rewrite(shapes, *planner);
}

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_DTENSOR_TRANSFORMS_PLACEDGRAPH_H

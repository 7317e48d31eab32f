//===- Planner.h - The cheapest resharding between layouts ------*- C++ -*-===//
//
// Finds the sequence of collectives that changes a tensor's layout at the least
// cost, by a shortest-path search whose nodes are layouts and whose edges are
// the steps of Step.h.
//
// For example, on a 2x2 mesh:
//
//   [partial, partial]
//     -> [shard(0), partial]     reduce-scatter over axis 0
//     -> [shard(0), replicate]   all-reduce over axis 1, of half the bytes
//
// That sends fewer bytes than an all-reduce over both axes followed by a slice.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_SHARDING_PLANNER_H
#define DTENSOR_SHARDING_PLANNER_H

#include "dtensor/Sharding/CostModel.h"

namespace mlir::dtensor {

struct ReshardPlan {
  llvm::SmallVector<Step, 2> steps;
  double seconds = 0;
};

/// Returns the cheapest steps from `from` to `to`, or nothing if every route
/// exceeds the memory limit of `model`.
///
/// If the model has no limit, the planner still avoids a buffer as large as the
/// whole tensor, unless a shard of `from` or `to` is that large or no other
/// route exists. The search is exact when at most four mesh axes have more than
/// one rank, and greedy otherwise. Costs and limits use the tensor's typical
/// shape.
std::optional<ReshardPlan> planReshard(const Layout &from, const Layout &to,
                                       TensorOnMesh tensor,
                                       const CostModel &model);

} // namespace mlir::dtensor

#endif // DTENSOR_SHARDING_PLANNER_H

//===- PlanMoves.cpp - Splits each redistribute into single steps ---------===//

#include "Graph.h"
#include "PlacedGraph.h"
#include "Propagation/RunnersUp.h"
#include "Rules/Resharding.h"
#include "dtensor/Dialect/DTensor/Transforms/Passes.h"
#include "dtensor/Sharding/Checker.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_PLANMOVESPASS
#include "dtensor/Dialect/DTensor/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

/// Replaces `op` by a chain of redistributes of one step each, following the
/// cheapest plan. The checker verifies each distinct plan once.
static LogicalResult
expandRedistribute(RedistributeOp op, ReshardPlanner &planner,
                   DenseSet<const ReshardPlan *> &checked) {
  RankedTensorType from = op.getInput().getType(), to = op.getType();
  auto fail = [&]() {
    return emitError(op.getLoc())
           << "cannot redistribute " << getPlainType(from) << " from "
           << describeLayout(from) << " to " << describeLayout(to) << ": ";
  };
  const ReshardPlan *plan = planner.plan(op, from, to);
  if (!plan)
    return fail() << "every route needs a buffer above the cost model's "
                     "memory_limit";
  if (checked.insert(plan).second)
    if (llvm::Error error = checkReshard(getLayout(from), getLayout(to),
                                         plan->steps, getTensorOnMesh(from)))
      return fail() << "the checker refused the planner's steps, which is a "
                       "fault in the compiler: "
                    << llvm::toString(std::move(error));
  if (plan->steps.empty())
    return success();
  if (areRemarksEnabled(op))
    noteRoute(op, *plan, planner);

  OpBuilder builder(op);
  MeshAttr mesh = getLayoutAttr(to).getMesh();
  for (const Step &step : ArrayRef(plan->steps).drop_back())
    op.getInputMutable().assign(RedistributeOp::create(
        builder, op.getLoc(), getPlacedType(from, mesh, step.to), op.getInput(),
        op.getReasonAttr()));
  return success();
}

namespace {
struct PlanMovesPass : dtensor::impl::PlanMovesPassBase<PlanMovesPass> {
  void runOnOperation() override {
    auto rewrite = [&](Shapes &, ReshardPlanner &planner) {
      DenseSet<const ReshardPlan *> checked;
      for (RedistributeOp op : getOperation().getOps<RedistributeOp>())
        if (failed(expandRedistribute(op, planner, checked)))
          return failure();
      return success();
    };
    if (failed(rewritePlacedGraph(getOperation(), rewrite)))
      signalPassFailure();
  }
};
} // namespace

//===- PlanMoves.cpp - Splits each redistribute into single steps ---------===//

#include "Graph.h"
#include "PlacedGraph.h"
#include "Propagation/RunnersUp.h"
#include "Rules/Resharding.h"
#include "dtensor/Dialect/DTensor/Transforms/Passes.h"
#include "dtensor/Sharding/Checker.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

#include <map>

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

/// Whether `op` takes little time and has no effect, so that it may move.
static bool isLight(Operation &op) {
  auto loops = dyn_cast<linalg::LinalgOp>(op);
  return isMemoryEffectFree(&op) &&
         (loops ? loops.getNumDpsInputs() <= 1
                : isa<RedistributeOp, arith::ConstantOp>(op) ||
                      isa_and_present<tensor::TensorDialect>(op.getDialect()));
}

/// Reorders the consecutive `ops` so that the first collectives of all tensors
/// come before the second ones, and so on. Only then can they share buckets.
/// This is done for as many tensors at a time as the cost model has memory for.
static void groupSteps(ArrayRef<Operation *> ops, ReshardPlanner &planner) {
  DenseMap<Value, unsigned> depths;
  std::multimap<unsigned, Operation *> byDepth;
  double bytes = 0;
  unsigned numLater = 0;
  for (Operation *op : ops) {
    unsigned depth = 0;
    for (Value input : getInputs(op))
      depth = std::max(depth, depths.lookup(input));
    byDepth.emplace(depth, op);
    auto step = dyn_cast<RedistributeOp>(op);
    if (step && !isLocalReshard(step.getInput().getType(), step.getType())) {
      numLater += depth++ > 0;
      bytes += planner.getShardBytes(step, step.getType());
    }
    for (Value result : op->getResults())
      depths[result] = depth;
    if (op != ops.back() &&
        bytes < static_cast<double>(planner.getModel().scheduleMemory))
      continue;
    if (Operation *end = op->getNextNode(); numLater > 1)
      for (Operation *each : llvm::make_second_range(byDepth))
        each->moveBefore(end);
    depths.clear();
    byDepth.clear();
    bytes = 0;
    numLater = 0;
  }
}

/// Groups the steps that the parameters take at the start of `function`, and
/// those that the gradients take at the end of a backward.
static void groupStepsOfWeights(func::FuncOp function,
                                ReshardPlanner &planner) {
  auto isWeight = [&](Value value) {
    auto argument = dyn_cast<BlockArgument>(value);
    return !argument ||
           function.getArgAttr(argument.getArgNumber(), attr_names::parameter);
  };
  auto ops = llvm::to_vector(
      llvm::make_pointer_range(function.front().without_terminator()));
  ArrayRef<Operation *> first = ArrayRef(ops).take_while([&](Operation *op) {
    return isLight(*op) && llvm::all_of(getInputs(op), isWeight);
  });
  groupSteps(first, planner);
  if (!function->hasAttr(attr_names::backward))
    return;
  size_t start = ops.size();
  while (start > first.size() && isLight(*ops[start - 1]))
    --start;
  groupSteps(ArrayRef(ops).drop_front(start), planner);
}

namespace {
struct PlanMovesPass : dtensor::impl::PlanMovesPassBase<PlanMovesPass> {
  void runOnOperation() override {
    auto rewrite = [&](Shapes &, ReshardPlanner &planner) {
      DenseSet<const ReshardPlan *> checked;
      for (RedistributeOp op : getOperation().getOps<RedistributeOp>())
        if (failed(expandRedistribute(op, planner, checked)))
          return failure();
      groupStepsOfWeights(getOperation(), planner);
      return success();
    };
    if (failed(rewritePlacedGraph(getOperation(), rewrite)))
      signalPassFailure();
  }
};
} // namespace

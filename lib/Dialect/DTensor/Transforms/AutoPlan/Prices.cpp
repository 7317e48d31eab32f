//===- Prices.cpp - The time and memory of a step -------------------------===//

#include "AutoPlan/Prices.h"

#include "Graph.h"
#include "Rules/OpTimes.h"
#include "dtensor/Dialect/Compute/IR/LibraryOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace mlir::dtensor;

/// Light ops are fused, so only about this share of their tensors is in memory.
static constexpr double unfusedShare = 0.3;
/// A trained parameter also has a gradient, and two moments in its optimizer.
static constexpr double copiesInTraining = 4;
/// The collectives of about this many parameters share a bucket's latency.
static constexpr double parametersInBucket = 8;
/// A checkpointed layer saves about this share of what it otherwise would.
static constexpr double checkpointedShare = 0.16;
/// On NVLink, matmuls hide about this share of the transfers beside them.
static constexpr double hiddenShare = 0.6;

Port dtensor::getResultPort(RankedTensorType placed) {
  return {placed, getReducedType(placed)};
}

SmallVector<Port> dtensor::getOperandPorts(const OpSharding &sharding) {
  SmallVector<Layout> results =
      llvm::map_to_vector(sharding.results, getLayout);
  return llvm::map_to_vector(sharding.operands, [&](RankedTensorType type) {
    Layout layout = getLayout(type), gradient = layout.reduced();
    // Each rank's part of the work adds a term to a shared operand's gradient.
    for (auto [axis, kind] : llvm::enumerate(gradient.partials))
      if (layout.isReplicatedOn(axis) &&
          llvm::any_of(results, [&](const Layout &result) {
            return !result.isReplicatedOn(axis);
          }))
        kind = Reduction::Sum;
    return Port{type,
                getPlacedType(type, getLayoutAttr(type).getMesh(), gradient)};
  });
}

Pricer::Pricer(const Excerpt &excerpt, func::FuncOp function, Shapes &shapes,
               ReshardPlanner &planner)
    : excerpt(excerpt), shapes(shapes), planner(planner) {
  for (auto [argument, its] :
       llvm::zip(function.getArguments(), excerpt.arguments)) {
    repeats[argument] = its.repeats;
    if (its.isTrained)
      trained.insert(argument);
    if (!getParameterPaths(argument).empty())
      parameters.insert(argument);
  }
  for (Operation &op : function.front()) {
    bool isTrained = llvm::any_of(
        getInputs(&op), [&](Value input) { return hasGradient(input); });
    bool isCopy = isa<RedistributeOp>(op);
    double count =
        isCopy ? repeats.lookup(op.getOperand(0)) : excerpt.getRepeats(&op);
    for (Value result : op.getResults()) {
      repeats[result] = count;
      if (isTrained && isa<FloatType>(getElementTypeOrSelf(result)))
        trained.insert(result);
      if (isCopy && parameters.contains(op.getOperand(0)))
        parameters.insert(result);
    }
  }
  for (Operation &op : llvm::reverse(function.front())) {
    bool passesOn =
        isa<RedistributeOp, tensor::CollapseShapeOp, tensor::ExpandShapeOp>(
            op) &&
        matmulOperands.contains(op.getResult(0));
    if (passesOn || (isHeavy(&op) && isa<linalg::LinalgOp>(op)))
      matmulOperands.insert_range(op.getOperands());
  }
}

/// The time of a heavy op, relative to a matmul of as many operations.
static double getSlowdown(Operation *op, const OpSharding &sharding) {
  if (!compute::isAttention(op))
    return 1;
  // Attention runs at half that speed, but skips half of a causal mask. The
  // rank that has the last queries skips nothing.
  auto getQueryDim = [&](OpOperand &operand) {
    return compute::getStorageMap(operand)
        .getResultPosition(getAffineDimExpr(2, op->getContext()))
        .value_or(2);
  };
  compute::AttentionOptions options = compute::getAttentionOptions(op);
  bool isCausal = options.isCausal;
  if (options.mask) {
    OpOperand &mask = op->getOpOperand(compute::countRequiredInputs(op));
    isCausal |= cast<ShapedType>(options.mask.getType())
                    .getDimSize(getQueryDim(mask)) != 1;
  }
  Layout queries = getLayout(sharding.operands.front());
  return isCausal && queries.dims[getQueryDim(op->getOpOperand(0))].isWhole()
             ? 1
             : 2;
}

StepCost Pricer::priceOp(Operation *op, const ShardingRule &rule,
                         const OpSharding &sharding) {
  if (op->getNumResults() == 0 ||
      isa<tensor::CollapseShapeOp, tensor::ExpandShapeOp, tensor::CastOp>(op))
    return {};
  Value first = op->getResult(0);
  double count = repeats.lookup(first);
  double bytes = planner.getShardBytes(first, sharding.results.front());
  if (!isHeavy(op)) {
    // A slice or a gather reads only a part of its source.
    for (auto [operand, type] :
         llvm::zip_equal(rule.operands, sharding.operands))
      if (operand.use->getOwner() == op && !isa<tensor::ExtractSliceOp>(op))
        bytes =
            std::max(bytes, planner.getShardBytes(operand.use->get(), type));
    // The backward computes the op again, and then its gradient.
    double passes = hasGradient(first) ? 3 : 1;
    return {count * passes *
            planner.getModel().getMemorySeconds(unfusedShare * bytes)};
  }

  // The backward has an op like this one for each operand's gradient.
  auto passes = static_cast<double>(
      1 + llvm::count_if(op->getOperands(),
                         [&](Value operand) { return hasGradient(operand); }));
  double copies = hasGradient(first) ? count : 1;
  if (excerpt.isRecomputed(op)) {
    passes += 1;
    copies = 1 + (copies - 1) * checkpointedShare;
  }
  // The result is kept in the operands' precision, and a sum is scattered.
  TensorOnMesh result = getTensorOnMesh(sharding.results.front());
  bytes *=
      static_cast<double>(getTensorOnMesh(sharding.operands[0]).elementBytes) /
      static_cast<double>(result.elementBytes);
  for (auto [ranks, kind] : llvm::zip_equal(
           result.mesh, getLayout(sharding.results.front()).partials))
    bytes /= kind ? static_cast<double>(ranks) : 1;
  return {count * passes * getSlowdown(op, sharding) *
              getHeavySeconds(op, rule, sharding, shapes, planner),
          copies * bytes};
}

StepCost Pricer::priceArgument(BlockArgument argument, Type placed) {
  double bytes =
      repeats.lookup(argument) * planner.getShardBytes(argument, placed);
  if (!hasGradient(argument))
    return {0, bytes};
  return {planner.getModel().getMemorySeconds(bytes), copiesInTraining * bytes};
}

StepCost Pricer::priceResult(Value result, Type placed) {
  return {0, planner.getShardBytes(result, placed)};
}

/// Whether each shard of `placed` is one run of the whole tensor's elements.
static bool isContiguous(Type placed) {
  Layout layout = getLayout(placed);
  bool isOutermost = true;
  for (auto [split, size] :
       llvm::zip_equal(layout.dims, cast<ShapedType>(placed).getShape())) {
    if (!split.isWhole() && (!isOutermost || split.outer != 1))
      return false;
    isOutermost &= size == 1;
  }
  return true;
}

static bool packs(const Step &step, Type from, Type to) {
  if (step.kind == StepKind::AllGather || step.kind == StepKind::ReduceScatter)
    return !isContiguous(from) || !isContiguous(to);
  return step.kind != StepKind::Local && step.kind != StepKind::AllReduce;
}

double Pricer::price(Value value, Type from, Type to, bool mayHideGathers) {
  if (from == to)
    return 0;
  double seconds = planner.seconds(value, from, to);
  const ReshardPlan *plan = planner.plan(value, from, to);
  if (!plan)
    return seconds;
  if (llvm::any_of(plan->steps,
                   [&](const Step &step) { return packs(step, from, to); }))
    seconds += getPackingSeconds(value, from, to, planner);
  if (isTensorParallel) {
    constexpr double forbidden = 1e3;
    bool isMatrix =
        parameters.contains(value) && cast<ShapedType>(from).getRank() > 1;
    if (isMatrix || llvm::any_of(plan->steps, [](const Step &step) {
          return step.kind == StepKind::AllToAll;
        }))
      return forbidden;
    if (llvm::all_of(ArrayRef{from, to}, [](Type type) {
          Layout layout = getLayout(type);
          return layout.dims.empty() || layout.dims.back().isWhole();
        }))
      seconds = planner.seconds(value, from, to);
  }
  const CostModel &model = planner.getModel();
  double latency = 0;
  bool isHidden = model.overlaps;
  for (const Step &step : plan->steps) {
    if (step.kind == StepKind::Local)
      continue;
    latency += model.getRingDelay(step.kind, step.axes, 0).latency;
    isHidden &= step.kind == StepKind::AllReduce ||
                step.kind == StepKind::ReduceScatter ||
                (step.kind == StepKind::AllGather && mayHideGathers);
    for (unsigned axis : step.axes)
      isHidden &= model.axes[axis].link == Link::NVLink;
  }
  // A collective over peer memory may take less than a ring's latency.
  latency = std::min(latency, plan->seconds);
  if (isHidden)
    seconds -= hiddenShare * (plan->seconds - latency);
  if (parameters.contains(value))
    seconds -= latency * (1 - 1 / parametersInBucket);
  return repeats.lookup(value) * seconds;
}

//===- Propagate.cpp - Giving every tensor a layout -----------------------===//
//
// Propagation is one greedy walk in program order. For each op it enumerates
// the shardings that the op's rule allows (see Rules/Rules.h), takes the
// cheapest, and redistributes the operands that do not fit. For an MLP:
//
//   x: replicate   up: shard(1)   down: shard(0)
//   h = matmul(x, up)       shard(1)       no communication
//   a = relu(h)             shard(1)
//   y = matmul(a, down)     partial(sum)   the reduction stays pending
//   z = relu(y)             replicate      not linear: y is all-reduced
//
// Nothing is folded or reordered on the way, so each tensor gets the layout
// that it would have with eager DTensor. A plan's declared layouts are checked
// against that layout, and results are returned in it. The passes in Optimize/
// remove communication afterwards.
//
//===----------------------------------------------------------------------===//

#include "Propagation/Propagate.h"

#include "Graph.h"
#include "Propagation/Probes.h"
#include "Propagation/RunnersUp.h"
#include "Propagation/SignatureLayouts.h"
#include "Rules/AttentionShards.h"
#include "Rules/Expansions.h"
#include "Rules/FiniteFactors.h"
#include "Rules/Resharding.h"
#include "Rules/Rules.h"
#include "Rules/ShardGranularity.h"
#include "Rules/SizeChecks.h"
#include "Rules/StatedRules.h"
#include "SignatureAttrs.h"
#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Dialect/DTensor/IR/Locations.h"
#include "dtensor/Dialect/DTensor/Transforms/Passes.h"
#include "dtensor/Dialect/Flow/IR/Flow.h"
#include "dtensor/Support/ElementBytes.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/Support/FormatVariadic.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_PROPAGATEPASS
#include "dtensor/Dialect/DTensor/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

namespace {

/// The cost of a sharding. The fields compare in order, so a sharding that
/// leaves every shard on its rank beats any that does not.
struct Price {
  auto operator<=>(const Price &) const = default;
  bool movesShards = false;
  double seconds = 0;
};

class Propagator {
public:
  Propagator(func::FuncOp function, JointSignature signature, MeshAttr mesh,
             Shapes &shapes, ReshardPlanner &planner, RegionOptions regions)
      : function(function), signature(signature), mesh(mesh), shapes(shapes),
        planner(planner), regions(regions), builder(function),
        signatureLayouts(function, signature, mesh), probes(function, shapes),
        rebalancer(function.front(), shapes) {
    if (areRemarksEnabled(function) && !regions.isTrial)
      runnersUp.emplace(planner, shapes);
  }

  LogicalResult run();

private:
  RankedTensorType canonical(Type placed) {
    return signatureLayouts.canonical(placed);
  }
  Value findNearestCopy(Value value, Type type);
  Value redistribute(Value value, RankedTensorType type, Location loc,
                     const Twine &reason);
  void replaceByRedistribute(Operation *op, const Twine &reason);

  Price priceOf(Operation *op, const ShardingRule &rule,
                const OpSharding &sharding, ArrayRef<Type> hints);
  SmallVector<OperandHint> findIntermediateLayouts(const ShardingRule &rule,
                                                   const OpSharding &sharding);
  void applyRule(Operation *op, const ShardingRule &rule);
  LogicalResult checkDeclaredLayout(FromLocalOp op);
  void placeResults(MutableArrayRef<OpOperand> results);
  LogicalResult finishForward(Operation *next);
  /// Gives the results of `op` their layouts, or emits an error. Sets
  /// `expanded` if it replaced the op by new ops that are still to be placed.
  LogicalResult place(Operation *op, bool &expanded);

  func::FuncOp function;
  JointSignature signature;
  MeshAttr mesh;
  Shapes &shapes;
  ReshardPlanner &planner;
  RegionOptions regions;
  OpBuilder builder;
  SignatureLayouts signatureLayouts;
  Probes probes;
  /// The redistributed copies of each value, and the original of each copy.
  DenseMap<Value, SmallVector<Value, 2>> copies;
  DenseMap<Value, Value> originals;
  /// Values computed from shards that the compiler, not the plan, chose to send
  /// to other ranks. The plan's author cannot know their layouts.
  DenseSet<Value> rearranged;
  /// Values whose layout the graph explicitly asks for.
  DenseSet<Value> requested;
  /// For a partial value in the backward, the location of the op that first
  /// made it partial.
  DenseMap<Value, Location> origins;
  /// The wrong declarations so far, each with the layout that was found.
  DenseSet<std::tuple<Location, StringAttr, Type>> warned;
  bool isInBackward = false;
  Rebalancer rebalancer;
  DropoutLayouts dropouts;
  std::optional<ShardingRunnersUp> runnersUp;
};

} // namespace

/// Among `value` and its redistributed copies, returns the one that is cheapest
/// to redistribute to `type`.
Value Propagator::findNearestCopy(Value value, Type type) {
  auto known = copies.find(originals.lookup_or(value, value));
  if (value.getType() == type || known == copies.end())
    return value;
  Value nearest = known->first;
  for (Value copy : known->second) {
    // Skip a copy that is a slice of the wanted shard. Simplification will
    // later derive that copy from the new one by slicing.
    if (!isLocalReshard(copy.getType(), type) &&
        isLocalReshard(type, copy.getType()))
      continue;
    if (planner.seconds(value, copy.getType(), type) <
        planner.seconds(value, nearest.getType(), type))
      nearest = copy;
  }
  return nearest;
}

/// Returns `value` in the layout of `type`, reusing an earlier redistribute
/// where it can.
Value Propagator::redistribute(Value value, RankedTensorType type, Location loc,
                               const Twine &reason) {
  Value source = findNearestCopy(value, type);
  if (source.getType() == type)
    return source;
  if (Value remade = rematerialize(builder, source, type, shapes))
    return remade;
  if (runnersUp)
    loc = runnersUp->annotate(loc, value, source, type);
  Value resharded = RedistributeOp::create(
      builder, loc, type, source,
      reason.str().empty() ? StringAttr() : builder.getStringAttr(reason));
  Value original = originals.lookup_or(value, value);
  copies[original].push_back(resharded);
  originals[resharded] = original;
  return resharded;
}

/// Replaces `op`, which only changes its operand's layout, with a redistribute.
/// If the result asks for no layout, replaces `op` with its operand.
void Propagator::replaceByRedistribute(Operation *op, const Twine &reason) {
  Value value = op->getOperand(0);
  if (Type wanted = op->getResult(0).getType(); isPlaced(wanted)) {
    value = redistribute(value, canonical(wanted), op->getLoc(), reason);
    requested.insert(value);
  }
  op->getResult(0).replaceAllUsesWith(value);
  shapes.erase(op);
}

/// A rough estimate of the time of `op` if one rank did all its work, at the
/// typical sizes. Each iteration counts as a multiply-add. Memory traffic does
/// not count, since most ops will be fused.
static double estimateSeconds(Operation *op, const ShardingRule &rule,
                              Shapes &shapes, const CostModel &model) {
  int64_t elementBytes = rule.operands.empty()
                             ? 4
                             : getElementBytes(getElementTypeOrSelf(
                                   rule.operands.front().use->get()));
  double seconds = 2 / model.getFlops(elementBytes);
  for (AffineExpr size : getFactorSizes(op, rule, shapes))
    if (size)
      seconds *=
          static_cast<double>(shapes.evaluate(size, Sizes::Sample::Typical));
  return seconds;
}

/// The element type in which a partial sum in `value` will be sent. If its only
/// use, through any reshapes, is an op that rounds it, that is the rounded
/// type.
static Type findSentElement(Value value) {
  while (
      value.hasOneUse() &&
      isa<tensor::CollapseShapeOp, tensor::ExpandShapeOp>(*value.user_begin()))
    value = value.user_begin()->getResult(0);
  if (value.hasOneUse() && roundsTerms(*value.use_begin()))
    value = value.user_begin()->getResult(0);
  return cast<ShapedType>(value.getType()).getElementType();
}

/// The cost of the communication that `sharding` causes: redistributing the
/// operands now, and reducing any partial results later.
Price Propagator::priceOf(Operation *op, const ShardingRule &rule,
                          const OpSharding &sharding, ArrayRef<Type> hints) {
  Price price;
  bool splitsIntoTerms = false;
  for (auto [operand, type] :
       llvm::zip_equal(rule.operands, sharding.operands)) {
    Value value = operand.use->get();
    if (!operand.isRead || value.getDefiningOp<linalg::FillOp>())
      continue;
    Type from = findNearestCopy(value, type).getType();
    price.movesShards |=
        !keepsShards(getLayout(from), getLayout(type), getTensorOnMesh(type));
    splitsIntoTerms |=
        getLayout(type).isPartial() && !getLayout(from).isPartial();
    // The value's other users may well want the same gather or reduction, so
    // divide its cost among them.
    unsigned mostSharers = isLocalReshard(type, from) ? 8 : 1;
    unsigned sharers = 1;
    while (sharers < mostSharers && value.hasNUsesOrMore(sharers + 1))
      ++sharers;
    price.seconds += planner.seconds(value, from, type) / sharers;
  }
  // The small discount breaks ties in favor of reducing later, when the
  // reduction may merge with another.
  double discount = splitsIntoTerms ? 1 : 0.999;
  for (auto [result, type, hint] :
       llvm::zip_equal(op->getResults(), sharding.results, hints)) {
    if (!getLayout(type).isPartial())
      continue;
    Type sent = type.clone(type.getShape(), findSentElement(result));
    price.seconds += discount * (hint ? planner.seconds(result, type, hint)
                                      : planner.secondsToReduce(result, sent));
  }
  return price;
}

/// The intermediate layouts of the plans that take the operands to `sharding`.
/// The op may be able to run in one of those, which saves the remaining steps.
SmallVector<OperandHint>
Propagator::findIntermediateLayouts(const ShardingRule &rule,
                                    const OpSharding &sharding) {
  SmallVector<OperandHint> intermediates;
  for (auto [index, operand, type] :
       llvm::enumerate(rule.operands, sharding.operands)) {
    if (!operand.isRead)
      continue;
    Value value = operand.use->get();
    const ReshardPlan *plan =
        planner.plan(value, findNearestCopy(value, type).getType(), type);
    if (plan && !plan->steps.empty())
      for (const Step &step : ArrayRef(plan->steps).drop_back())
        intermediates.emplace_back(index, getPlacedType(type, mesh, step.to));
  }
  return intermediates;
}

/// If the reshape `op` takes a sharded dimension apart into a number of blocks
/// that the ranks cannot share evenly, says so. Such blocks are usually heads.
static std::string explainUnevenBlocks(tensor::ExpandShapeOp op) {
  RankedTensorType source = op.getSrcType();
  MeshAttr mesh = getLayoutAttr(source).getMesh();
  Layout layout = getLayout(source);
  for (auto [split, size, group] : llvm::zip_equal(
           layout.dims, source.getShape(), op.getReassociationIndices())) {
    int64_t count = op.getResultType().getDimSize(group.front());
    int64_t ranks = groupSize(mesh.getShape(), split.axes);
    if (split.outer == 1 && count > 1 && size > count && count % ranks != 0)
      return llvm::formatv(
          ": {0} heads (or blocks) of {1} do not divide among {2} ranks", count,
          size / count, ranks);
  }
  return "";
}

/// The reason to report for redistributing `operand` of `op` to `to`.
static std::string explainRedistribute(Operation *op, Value operand, Type to,
                                       Location loc) {
  // If the operand is reduced just before a boundary, as when a bias is added,
  // report the boundary as the reason.
  RedistributeOp next = op->getNumResults() == 1
                            ? getOnlyRedistribute(op->getResult(0))
                            : nullptr;
  if (next && next.getReason() && getReducedType(operand.getType()) == to)
    return next.getReason()->str();
  std::string user = isa<tensor::ExpandShapeOp, tensor::CollapseShapeOp>(op)
                         ? "a reshape"
                         : "an op";
  if (std::optional<StringRef> module = getModulePath(op->getLoc());
      module && !module->empty() && module != getModulePath(loc))
    user += " of '" + module->str() + "'";
  auto expand = dyn_cast<tensor::ExpandShapeOp>(op);
  return user + " cannot take " + describeLayout(operand.getType()) +
         (expand ? explainUnevenBlocks(expand) : "");
}

/// Chooses the cheapest sharding of `op`, redistributes its operands to match,
/// and sets the types of its results.
void Propagator::applyRule(Operation *op, const ShardingRule &rule) {
  // A result's type may require a layout (`asked`). Failing that, a
  // redistribute that is its only user hints at one.
  SmallVector<Type> asked, hints;
  for (Value result : op->getResults()) {
    Type type = result.getType();
    asked.push_back(isPlaced(type) ? canonical(type) : Type());
    RedistributeOp user = getOnlyRedistribute(result);
    hints.push_back(user && !asked.back() ? canonical(user.getType())
                                          : asked.back());
  }
  if (Type required = dropouts.findRequiredType(op))
    asked.front() = hints.front() = required;

  // Rounding a partial sum is fused into the op that computes the sum, so
  // splitting it would save no time.
  bool isRounding = llvm::any_of(rule.operands, [](const auto &operand) {
    return getLayout(operand.use->get().getType()).isPartial() &&
           roundsTerms(*operand.use);
  });
  double seconds =
      isRounding ? 0 : estimateSeconds(op, rule, shapes, planner.getModel());
  OpSharding best;
  std::optional<std::pair<bool, Price>> lowest;
  auto consider = [&](const OpSharding &sharding) {
    if (mayChangeInfinities(op, rule, sharding))
      return;
    bool differs = !llvm::equal(asked, sharding.results,
                                [](Type a, Type b) { return !a || a == b; });
    std::pair<bool, Price> price = {differs,
                                    priceOf(op, rule, sharding, hints)};
    price.second.seconds += seconds / static_cast<double>(sharding.parts);
    if (!lowest || price < *lowest) {
      lowest = price;
      best = sharding;
    }
    if (runnersUp)
      runnersUp->consider(
          sharding, {differs, price.second.movesShards, price.second.seconds});
  };
  forEachSharding(op, rule, asked, consider);
  if (lowest && lowest->second.movesShards)
    if (SmallVector<OperandHint> intermediates =
            findIntermediateLayouts(rule, best);
        !intermediates.empty())
      forEachSharding(op, rule, asked, consider, intermediates);
  if (runnersUp)
    runnersUp->decide(op, rule, [&](Value value, Type type) {
      return findNearestCopy(value, type);
    });

  bool isRearranged = lowest && lowest->second.movesShards;
  if (auto expand = dyn_cast<tensor::ExpandShapeOp>(op);
      expand && isRearranged && !hints.front())
    best = rebalancer.rebalance(expand, rule, best);
  std::optional<Location> origin;
  for (auto [operand, type] : llvm::zip_equal(rule.operands, best.operands)) {
    Value value = operand.use->get();
    if (!operand.isRead) {
      if (value.getType() != type)
        operand.use->set(shapes.buildEmpty(builder, op->getLoc(), value, type));
      continue;
    }
    isRearranged |= rearranged.contains(value);
    // A backward has no module boundaries, so attribute a reduction to the op
    // that made the value partial.
    Location loc = op->getLoc();
    if (auto began = origins.find(value); began != origins.end()) {
      if (getLayout(type).isPartial())
        origin = began->second;
      else
        loc = began->second;
    }
    if (value.getType() != type)
      operand.use->set(redistribute(value, type, loc,
                                    explainRedistribute(op, value, type, loc)));
  }

  builder.setInsertionPointAfter(op);
  for (auto [result, type, wanted] :
       llvm::zip_equal(op->getResults(), best.results, asked)) {
    result.setType(type);
    if (isRearranged)
      rearranged.insert(result);
    if (isInBackward && getLayout(type).isPartial())
      origins.try_emplace(result, origin.value_or(op->getLoc()));
    StringAttr reason;
    if (!wanted && isa<tensor::CollapseShapeOp>(op) &&
        !getOnlyRedistribute(result)) {
      wanted = rebalancer.restore(type);
      reason = builder.getStringAttr("restoring the plan's shard boundaries");
    }
    if (wanted && wanted != type) {
      auto resharded =
          RedistributeOp::create(builder, op->getLoc(), wanted, result, reason);
      result.replaceAllUsesExcept(resharded, resharded);
      if (reason && isRearranged)
        rearranged.insert(resharded);
    }
  }
}

static bool comesFromRegion(Value value) {
  auto whole = value.getDefiningOp<FromLocalOp>();
  auto map = whole ? whole.getInput().getDefiningOp<LocalMapOp>() : nullptr;
  return map && flow::containsRun(map);
}

/// Compares the layout that the plan declares in `op` with the one that
/// propagation found. A mismatch is a warning, or an error if the plan is
/// strict.
LogicalResult Propagator::checkDeclaredLayout(FromLocalOp op) {
  // Accept the differences that a plan's author cannot foresee: a `unit`, a
  // resharding that the compiler chose, its layout for the result of a loop or
  // a branch, and a fill, which can take any layout.
  auto withoutUnits = [](Type type) {
    Layout layout = getLayout(type);
    for (DimSplit &split : layout.dims)
      split.unit = 1;
    return layout;
  };
  Type actual = op.getInput().getType();
  if (withoutUnits(actual) == withoutUnits(canonical(op.getType())) ||
      rearranged.contains(op.getInput()) || comesFromRegion(op.getInput()) ||
      op.getInput().getDefiningOp<linalg::FillOp>())
    return success();
  // A checkpoint calls its modules again, which needs no second warning.
  if (!warned.insert({op.getLoc(), op.getReasonAttr(), actual}).second)
    return success();
  bool isStrict = function->hasAttr(attr_names::strict);
  InFlightDiagnostic diagnostic =
      isStrict ? emitError(op.getLoc()) : emitWarning(op.getLoc());
  diagnostic << op.getReason().value_or("this tensor") << " is declared "
             << describeLayout(op.getType()) << ", but it is "
             << describeLayout(actual);
  if (!isStrict)
    diagnostic << "; it is redistributed, so the result stays right";
  return failure(isStrict);
}

void Propagator::placeResults(MutableArrayRef<OpOperand> results) {
  SignatureAttrs attrs(function);
  for (OpOperand &result : results) {
    unsigned index = result.getOperandNumber();
    Value value = result.get();
    if (!isPlaced(value.getType()))
      continue;
    RankedTensorType type = signatureLayouts.chooseResultType(
        index, value, {requested.contains(value), rearranged.contains(value)});
    result.set(redistribute(value, type, value.getLoc(),
                            signatureLayouts.describeResult(index)));
    attrs.results[index].erase(attr_names::layout);
  }
}

/// Places the forward's results, and then the tangents that arrive for them.
LogicalResult Propagator::finishForward(Operation *next) {
  MutableArrayRef<OpOperand> outputs =
      function.front().getTerminator()->getOpOperands().take_front(
          signature.numOutputs);
  for (OpOperand &output : outputs)
    if (Operation *op = output.get().getDefiningOp();
        op && !op->isBeforeInBlock(next))
      return emitError(next->getLoc())
             << "a tangent is used before result " << output.getOperandNumber()
             << " is computed";
  builder.setInsertionPoint(next);
  placeResults(outputs);
  isInBackward = true;

  return signatureLayouts.placeTangents();
}

LogicalResult Propagator::place(Operation *op, bool &expanded) {
  builder.setInsertionPoint(op);
  if (isa<CallOp>(op))
    return emitError(op->getLoc()) << "a module call has not been inlined; run "
                                      "--dtensor-insert-boundaries first";
  if (isa<func::ReturnOp>(op)) {
    placeResults(op->getOpOperands().drop_front(signature.numOutputs));
  } else if (auto toLocal = dyn_cast<ToLocalOp>(op)) {
    toLocal.getResult().setType(getShardType(toLocal.getInput().getType()));
  } else if (auto fromLocal = dyn_cast<FromLocalOp>(op)) {
    Value input = fromLocal.getInput();
    if (isPlaced(input.getType())) {
      if (failed(checkDeclaredLayout(fromLocal)))
        return failure();
      replaceByRedistribute(op, "the declared layout of " +
                                    fromLocal.getReason().value_or("a tensor"));
      return success();
    }
    RankedTensorType type = canonical(fromLocal.getType());
    auto left = input.getDefiningOp<ToLocalOp>();
    if (left && left.getInput().getType() == type) {
      fromLocal.getResult().replaceAllUsesWith(left.getInput());
      shapes.erase(op);
      if (left->use_empty())
        shapes.erase(left);
    } else {
      fromLocal.getResult().setType(type);
      input.setType(getShardType(type));
    }
  } else if (auto request = dyn_cast<RedistributeOp>(op)) {
    if (request.getInput().getType() == canonical(request.getType()))
      rearranged.erase(request.getInput());
    replaceByRedistribute(op, request.getReason().value_or(""));
  } else if (isa<flow::RunOp>(op)) {
    if (!regions.expand)
      return emitError(op->getLoc())
             << "this is a loop or a branch; run --dtensor-propagate-regions";
    expanded = true;
    return failed(verifyNoShards(op)) ? failure()
                                      : regions.expand(op, shapes, planner);
  } else if (!isa<LocalMapOp>(op) && touchesTensors(op)) {
    if (failed(verifyNoShards(op)))
      return failure();
    if (isa<tensor::CastOp>(op) && getPlainType(op->getOperand(0).getType()) ==
                                       getPlainType(op->getResultTypes()[0])) {
      replaceByRedistribute(op, "");
      return success();
    }
    if (failed(verifyStatedRule(op)))
      return failure();
    auto topK = dyn_cast<compute::TopKOp>(op);
    expanded = topK && succeeded(splitTopK(topK, mesh, shapes));
    if (expanded)
      return success();
    if (std::optional<ShardingRule> rule = getShardingRule(op, shapes)) {
      applyRule(op, *rule);
      return success();
    }
    expanded = true;
    bool gathers = llvm::any_of(getInputs(op), [&](Value input) {
      return isPlaced(input.getType()) &&
             (getLayout(input.getType()).isSharded() ||
              rearranged.contains(input));
    });
    FailureOr<SmallVector<Value>> results = runReplicated(op, mesh, shapes);
    if (succeeded(results) && gathers)
      rearranged.insert_range(*results);
    return success(succeeded(results));
  }
  return success();
}

LogicalResult Propagator::run() {
  signatureLayouts.placeArguments(
      [&](BlockArgument argument) { probes.settle(argument); });
  Block &body = function.front();
  Operation *startOfBackward = signatureLayouts.findStartOfBackward();
  for (Operation *op = &body.front(); op;) {
    if (op == startOfBackward &&
        failed(finishForward(std::exchange(startOfBackward, nullptr))))
      return failure();
    Operation *previous = op->getPrevNode(), *next = op->getNextNode();
    bool expanded = false;
    probes.follow(op);
    if (failed(place(op, expanded)))
      return failure();
    probes.arrive(/*isFinal=*/!expanded);
    if (expanded)
      next = previous ? previous->getNextNode() : &body.front();
    op = next;
  }
  updateSignature(function);
  if (!regions.isTrial)
    probes.report();
  // Erase the destinations and fills that were rebuilt in another layout.
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(body)))
    if (isa<tensor::EmptyOp, linalg::FillOp>(op) && isOpTriviallyDead(&op))
      shapes.erase(&op);
  return success();
}

LogicalResult dtensor::propagate(func::FuncOp function, RegionOptions regions) {
  FailureOr<MeshAttr> mesh = resolveMesh(function);
  if (failed(mesh))
    return failure();
  Shapes shapes(function);
  if (failed(verifyShapes(function, shapes)) ||
      failed(verifyBlocks(function, shapes)))
    return failure();
  FailureOr<ReshardPlanner> planner = ReshardPlanner::create(function, shapes);
  FailureOr<JointSignature> signature = getJointSignature(function);
  if (failed(planner) || failed(signature))
    return failure();
  return Propagator(function, *signature, *mesh, shapes, *planner, regions)
      .run();
}

namespace {
struct PropagatePass : dtensor::impl::PropagatePassBase<PropagatePass> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    // Once --dtensor-propagate-regions has run, each flow.run is in a
    // local_map.
    bool isDone =
        flow::isRegion(function) ||
        llvm::any_of(function.getOps<LocalMapOp>(), flow::containsRun);
    if (isGlobalGraph(function) && !isDone && failed(propagate(function)))
      signalPassFailure();
  }
};
} // namespace

//===- Estimate.cpp - What a plan would cost ------------------------------===//

#include "AutoPlan/Estimate.h"

#include "Graph.h"
#include "Plan/PlanEntries.h"
#include "Rules/OpTimes.h"
#include "dtensor/Dialect/DTensor/Transforms/Passes.h"
#include "mlir/Pass/PassManager.h"
#include "llvm/ADT/MapVector.h"

using namespace mlir;
using namespace mlir::dtensor;

static void addLayoutPasses(OpPassManager &pm, bool keepsWeights) {
  pm.addPass(createReshardWeightsPass({keepsWeights}));
  pm.addPass(createPropagatePass());
  pm.addPass(createKeepRowsLocalPass());
  pm.addPass(createPrepareLossesPass());
  pm.addPass(createShardSequencesPass());
  pm.addPass(createSimplifyPass());
}

void dtensor::getEstimateDialects(DialectRegistry &registry) {
  OpPassManager pm;
  pm.addPass(createInsertBoundariesPass());
  pm.addPass(createNormalizePass());
  addLayoutPasses(pm, /*keepsWeights=*/false);
  pm.getDependentDialects(registry);
}

static LogicalResult runPasses(Operation *op,
                               function_ref<void(OpPassManager &)> addPasses) {
  PassManager pm(op->getName());
  pm.enableVerifier(false);
  addPasses(pm);
  return pm.run(op);
}

/// Erases the ops that no result depends on, even if they check something.
static void eraseUnused(func::FuncOp function) {
  for (Operation &op :
       llvm::make_early_inc_range(llvm::reverse(function.front())))
    if (op.use_empty() && op.getNumResults() > 0)
      op.erase();
}

LogicalResult dtensor::flatten(ModuleOp copy, const Excerpt &excerpt,
                               function_ref<void(func::FuncOp)> inspect) {
  if (failed(runPasses(copy, [](OpPassManager &pm) {
        pm.addPass(createInsertBoundariesPass());
      })))
    return failure();
  func::FuncOp function = getGraph(copy);
  if (inspect)
    inspect(function);
  function.front().getTerminator()->eraseOperands(excerpt.unread);
  if (failed(function.eraseResults(excerpt.unread)))
    return failure();
  eraseUnused(function);
  return runPasses(
      function, [](OpPassManager &pm) { pm.addPass(createNormalizePass()); });
}

/// Adds up the prices of a function whose tensors all have layouts.
static StepCost addUp(func::FuncOp function, Pricer &pricer, Shapes &shapes) {
  StepCost cost;
  // The layouts in which the gradients of each tensor arrive.
  llvm::MapVector<Value, SetVector<Type>> gradients;
  auto addGradient = [&](Value value, Type type) {
    while (auto copy = value.getDefiningOp<RedistributeOp>())
      value = copy.getInput();
    if (pricer.hasGradient(value))
      gradients[value].insert(type);
  };
  for (BlockArgument argument : function.getArguments())
    if (isPlaced(argument.getType()))
      cost += pricer.priceArgument(argument, argument.getType());
  for (Operation &op : function.front()) {
    if (auto move = dyn_cast<RedistributeOp>(op)) {
      cost.seconds += pricer.priceMove(
          move.getInput(), move.getInput().getType(), move.getType());
    } else if (isa<ToLocalOp, func::ReturnOp>(op)) {
      for (OpOperand &use : op.getOpOperands()) {
        Value value = skipToLocal(use).get();
        if (!isPlaced(value.getType()))
          continue;
        addGradient(value, getReducedType(value.getType()));
        if (isa<func::ReturnOp>(op))
          cost += pricer.priceResult(value, value.getType());
      }
    } else if (std::optional<ShardingRule> rule = getShardingRule(&op, shapes);
               rule && op.getNumResults() > 0 && !isBlank(op.getResult(0))) {
      OpSharding sharding = getSharding(&op, *rule);
      cost += pricer.priceOp(&op, *rule, sharding);
      if (pricer.hasGradient(op.getResult(0)))
        for (auto [operand, port] :
             llvm::zip_equal(rule->operands, getOperandPorts(sharding)))
          if (operand.isRead)
            addGradient(operand.use->get(), port.gradient);
    }
  }

  // A tensor's gradients are added up in whichever layout is cheapest.
  for (auto &[value, types] : gradients) {
    Type wanted = getReducedType(value.getType());
    auto priceThrough = [&](Type sum) {
      double seconds = pricer.priceGradientMove(value, sum, wanted);
      for (Type type : types)
        seconds += pricer.priceGradientMove(value, type, sum);
      return seconds;
    };
    double least = priceThrough(wanted);
    for (Type type : types)
      least = std::min(least, priceThrough(type));
    cost.seconds += least;
  }
  return cost;
}

static FailureOr<StepCost>
estimateCopy(ModuleOp copy, const Excerpt &excerpt,
             function_ref<void(func::FuncOp)> inspect = {}) {
  func::FuncOp function = getGraph(copy);
  if (failed(flatten(copy, excerpt, inspect)) ||
      failed(runPasses(function, [&](OpPassManager &pm) {
        addLayoutPasses(pm, /*keepsWeights=*/!excerpt.hasBackward);
      })))
    return failure();
  eraseUnused(function);
  Shapes shapes(function);
  FailureOr<ReshardPlanner> planner = ReshardPlanner::create(function, shapes);
  if (failed(planner))
    return failure();
  Pricer pricer(excerpt, function, shapes, *planner);
  return addUp(function, pricer, shapes);
}

FailureOr<StepCost> dtensor::estimate(const Excerpt &excerpt) {
  OwningOpRef<ModuleOp> copy = excerpt.module.get().clone();
  // The plan's warnings come when it is compiled.
  ScopedDiagnosticHandler silencer(copy->getContext(), [](Diagnostic &message) {
    return failure(message.getSeverity() == DiagnosticSeverity::Error);
  });
  return estimateCopy(*copy, excerpt);
}

DraftEstimator::DraftEstimator(const PlanSpace &space) : space(space) {
  Draft empty;
  empty.types.resize(space.sites.size());
  given = compile(empty).value_or(Outcome());
}

std::optional<DraftEstimator::Outcome>
DraftEstimator::compile(const Draft &draft) {
  const Excerpt &excerpt = space.excerpt;
  effort += excerpt.numOps;
  Outcome outcome;
  OwningOpRef<ModuleOp> copy = excerpt.module.get().clone();
  ScopedDiagnosticHandler silencer(
      copy->getContext(), [&](Diagnostic &message) {
        outcome.numWarnings +=
            message.getSeverity() == DiagnosticSeverity::Warning;
      });
  PlanOp plan = *copy->getOps<PlanOp>().begin();
  for (const PlanFileEntry &entry : space.getEntries(draft, excerpt.modules))
    if (failed(addEntry(plan, entry, excerpt.modules)))
      return std::nullopt;
  FailureOr<StepCost> cost =
      estimateCopy(*copy, excerpt, [&](func::FuncOp function) {
        for (unsigned index : llvm::seq(function.getNumArguments()))
          outcome.numShardedInputs +=
              function.getArgAttr(index, attr_names::layout) &&
              !function.getArgAttr(index, attr_names::parameter);
      });
  if (failed(cost))
    return std::nullopt;
  outcome.cost = *cost;
  return outcome;
}

std::optional<StepCost> DraftEstimator::estimate(const Draft &draft) {
  std::optional<Outcome> outcome = compile(draft);
  if (!outcome || outcome->numWarnings > given.numWarnings ||
      outcome->numShardedInputs > given.numShardedInputs)
    return std::nullopt;
  return outcome->cost;
}

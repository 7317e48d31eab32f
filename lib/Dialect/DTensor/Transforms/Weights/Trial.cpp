//===- Trial.cpp - Pricing a rewrite by propagating a copy ----------------===//

#include "Weights/Trial.h"

#include "Graph.h"
#include "Propagation/Propagate.h"
#include "Rules/OpTimes.h"
#include "Rules/StatedRules.h"
#include "dtensor/Dialect/Utils/Remarks.h"
#include "mlir/IR/Verifier.h"
#include "llvm/Support/Threading.h"

#include <set>

using namespace mlir;
using namespace mlir::dtensor;

namespace {
/// Adds up the time of a propagated function on the rank with the most work.
class Clock {
public:
  Clock(func::FuncOp function, Shapes &shapes, ReshardPlanner &planner);

  double seconds = 0;

private:
  void findWeights(func::FuncOp function);
  void addHeavy(Operation *op);
  void addRedistribute(RedistributeOp op);

  Shapes &shapes;
  ReshardPlanner &planner;
  const CostModel &model;
  /// The values that only light ops separate from the parameters, and from the
  /// gradients. No matmul waits between their collectives, so those will merge.
  DenseSet<Value> weights, gradients;
  std::set<std::tuple<bool, size_t, StepKind>> buckets;
};
} // namespace

Clock::Clock(func::FuncOp function, Shapes &shapes, ReshardPlanner &planner)
    : shapes(shapes), planner(planner), model(planner.getModel()) {
  findWeights(function);
  for (Operation &op : function.front()) {
    if (op.use_empty())
      continue;
    if (auto redistribute = dyn_cast<RedistributeOp>(op))
      addRedistribute(redistribute);
    else if (isHeavy(&op))
      addHeavy(&op);
  }
}

void Clock::findWeights(func::FuncOp function) {
  for (BlockArgument argument : function.getArguments())
    if (function.getArgAttr(argument.getArgNumber(), attr_names::parameter))
      weights.insert(argument);
  for (Operation &op : function.front())
    if (!isHeavy(&op) && llvm::all_of(getInputs(&op), [&](Value input) {
          return weights.contains(input);
        }))
      weights.insert_range(op.getResults());

  auto endsInGradient = [&](OpOperand &use) {
    Operation *user = use.getOwner();
    if (isa<func::ReturnOp>(user))
      return function.getResultAttr(use.getOperandNumber(),
                                    attr_names::gradientOf) != nullptr;
    return !isHeavy(user) && user->getNumResults() == 1 &&
           gradients.contains(user->getResult(0));
  };
  for (Operation &op : llvm::reverse(function.front()))
    if (llvm::all_of(op.getUses(), endsInGradient))
      gradients.insert_range(op.getResults());
}

void Clock::addHeavy(Operation *op) {
  if (std::optional<ShardingRule> rule = getShardingRule(op, shapes))
    seconds +=
        getHeavySeconds(op, *rule, getSharding(op, *rule), shapes, planner);
}

void Clock::addRedistribute(RedistributeOp op) {
  Value input = op.getInput();
  seconds += planner.seconds(input, input.getType(), op.getType());
  const ReshardPlan *plan = planner.plan(input, input.getType(), op.getType());
  if (!plan || isLocalReshard(input.getType(), op.getType()))
    return;
  seconds += getPackingSeconds(input, input.getType(), op.getType(), planner);
  bool isGradient = gradients.contains(op);
  if (!isGradient && !weights.contains(op))
    return;
  for (auto [index, step] : llvm::enumerate(plan->steps))
    if (step.kind != StepKind::Local &&
        !buckets.insert({isGradient, index, step.kind}).second)
      seconds -= model.getDelay(step.kind, step.axes, 0).latency;
}

/// Checks what propagation would, before it derives a rule.
static LogicalResult verifyGraph(func::FuncOp function) {
  if (failed(resolveMesh(function)) || failed(getJointSignature(function)))
    return failure();
  Shapes shapes(function);
  if (failed(verifyShapes(function, shapes)))
    return failure();
  for (Operation &op : function.front()) {
    bool takesShards =
        isa<FromLocalOp, ToLocalOp, LocalMapOp, func::ReturnOp>(op);
    if (isa<CallOp>(op) || (!takesShards && (failed(verifyNoShards(&op)) ||
                                             failed(verifyStatedRule(&op)))))
      return failure();
  }
  return success();
}

std::optional<Trial>
dtensor::runTrial(func::FuncOp function,
                  function_ref<LogicalResult(func::FuncOp)> rewrite) {
  // The settings, such as the cost model, may be on any module around.
  OwningOpRef<ModuleOp> module = ModuleOp::create(function.getLoc());
  for (Operation *outer = function->getParentOp(); outer;
       outer = outer->getParentOp())
    for (NamedAttribute attr : outer->getDiscardableAttrs())
      if (!module.get()->hasAttr(attr.getName()))
        module.get()->setAttr(attr.getName(), attr.getValue());
  func::FuncOp copy = function.clone();
  module->push_back(copy);
  // Asking for a report must not change the choice.
  if (copy->removeAttr(explainedAttrName))
    for (Operation &op : llvm::make_early_inc_range(copy.front()))
      if (op.hasAttr(probeAttrName) && op.use_empty())
        op.erase();

  Trial trial;
  // The handler also sees the diagnostics of other threads' functions.
  ScopedDiagnosticHandler silencer(
      function.getContext(),
      [&, thread = llvm::get_threadid()](Diagnostic &diagnostic) {
        if (llvm::get_threadid() != thread)
          return failure();
        trial.numWarnings +=
            diagnostic.getSeverity() == DiagnosticSeverity::Warning;
        return success();
      });
  if (failed(verifyGraph(copy)) || failed(rewrite(copy)) ||
      failed(verify(copy)) || failed(propagate(copy)))
    return std::nullopt;
  Shapes shapes(copy);
  FailureOr<ReshardPlanner> planner = ReshardPlanner::create(copy, shapes);
  if (failed(planner))
    return std::nullopt;
  trial.seconds = Clock(copy, shapes, *planner).seconds;
  for (auto [index, type] : llvm::enumerate(copy.getResultTypes()))
    if (!copy.getResultAttr(index, attr_names::state))
      trial.results.push_back(type);
  return trial;
}

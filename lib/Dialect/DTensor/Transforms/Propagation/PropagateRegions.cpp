//===- PropagateRegions.cpp - Layouts through loops and branches ----------===//
//
// When propagation comes to a `flow.run`, it propagates copies of its region
// functions, with the layouts that the operands have.
//
// A tensor that a loop carries has one layout at the start of each iteration,
// at its end, and after the loop. The candidates are the initial layout, those
// that the body gives when it starts from a candidate, and the partial layouts
// that the body reduces. The one with the least communication in all wins:
//
//   x = x + matmul(relu(matmul(x, up)), down)    replicate: one all-reduce in
//                                                each iteration either way
//   sum = sum + matmul(a[i], b[i])               partial: one after the loop
//
//===----------------------------------------------------------------------===//

#include "Graph.h"
#include "Propagation/Invariants.h"
#include "Propagation/Propagate.h"
#include "Rules/Expansions.h"
#include "Rules/Resharding.h"
#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Dialect/DTensor/Transforms/Passes.h"
#include "dtensor/Dialect/Flow/IR/Flow.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/SaveAndRestore.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_PROPAGATEREGIONSPASS
#include "dtensor/Dialect/DTensor/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;
using flow::RunOp;

/// How often a loop's body is tried with the layouts that it has just given,
/// and how often it is tried in all.
static constexpr size_t maxRounds = 4, maxTrials = 16;
/// The cost of a redistribute that sends nothing is far below this.
static constexpr double negligibleSeconds = 1e-9;

namespace {

/// A loop's body, propagated with one layout for each carried tensor.
struct LoopTrial {
  /// A layout that contradicts the plan is worse than any communication.
  bool isBetterThan(const LoopTrial &other) const {
    return body && (!other.body || warnings < other.warnings ||
                    (warnings == other.warnings &&
                     seconds < other.seconds - negligibleSeconds));
  }

  SmallVector<Type> carried;
  /// Null if propagation has failed.
  func::FuncOp body = {};
  unsigned warnings = 0;
  double seconds = 0;
  /// The layouts in which the body computes the next values.
  SmallVector<Type> yielded = {};
  /// The partial tensors that it reduces in each iteration.
  SetVector<Type> reduced = {};
};

class RegionPropagator {
public:
  explicit RegionPropagator(ModuleOp module)
      : module(module), symbols(module) {}

  LogicalResult propagateBody(func::FuncOp function);
  /// Erases the originals and the losing copies, and gives each other copy the
  /// name of its original.
  void keepChosenCopies();

private:
  func::FuncOp propagateCopy(RunOp run, StringAttr name, TypeRange arguments);
  LoopTrial tryLoop(RunOp run, ArrayRef<Type> carried, ReshardPlanner &planner);
  LoopTrial chooseCarried(RunOp run, ReshardPlanner &planner);
  FailureOr<SmallVector<Type>> placeLoop(RunOp run, ReshardPlanner &planner);
  FailureOr<SmallVector<Type>> placeBranch(RunOp run, ReshardPlanner &planner);
  double addUpSeconds(func::FuncOp function,
                      function_ref<double(Operation &)> weigh);

  ModuleOp module;
  SymbolTable symbols;
  /// The name of each copy's original.
  DenseMap<Operation *, StringAttr> originals;
  /// The communication of each placed `flow.run`, by its first function.
  DenseMap<StringAttr, double> secondsOfRuns;
  bool isTrial = false;
};

} // namespace

static SmallVector<Type> getArgumentTypes(RunOp run, ArrayRef<Type> carried) {
  SmallVector<Type> types(carried);
  llvm::append_range(types, run.getInputs().getTypes());
  return types;
}

/// The cost of taking `result`, if it is `placed`, to what its users need.
static double secondsAfter(Value result, Type placed, ReshardPlanner &planner) {
  RedistributeOp user = getOnlyRedistribute(result);
  if (!user)
    return planner.secondsToReduce(result, placed);
  Type wanted = user.getType();
  return planner.seconds(result, placed,
                         getPlacedType(wanted, getLayoutAttr(placed).getMesh(),
                                       getLayout(wanted)));
}

/// Returns null if propagation fails.
func::FuncOp RegionPropagator::propagateCopy(RunOp run, StringAttr name,
                                             TypeRange arguments) {
  auto copy = symbols.lookup<func::FuncOp>(name).clone();
  symbols.insert(copy);
  originals[copy] = name;
  copy->setAttr(attr_names::mesh, getEnclosingMesh(run));
  for (auto [argument, type] : llvm::zip(copy.getArguments(), arguments)) {
    argument.setType(type);
    copy.removeArgAttr(argument.getArgNumber(), attr_names::layout);
  }
  return succeeded(propagateBody(copy)) ? copy : nullptr;
}

/// The time of the communication in `function`, where each op counts as often
/// as `weigh` says.
double RegionPropagator::addUpSeconds(func::FuncOp function,
                                      function_ref<double(Operation &)> weigh) {
  Shapes shapes(function);
  FailureOr<ReshardPlanner> planner = ReshardPlanner::create(function, shapes);
  double total = 0;
  for (Operation &op : function.front()) {
    double seconds = 0;
    if (auto move = dyn_cast<RedistributeOp>(op); move && succeeded(planner))
      seconds =
          planner->seconds(move, move.getInput().getType(), move.getType());
    op.walk([&](RunOp run) {
      seconds += secondsOfRuns.lookup(run.getCallees().front());
    });
    if (seconds > negligibleSeconds)
      total += seconds * weigh(op);
  }
  return total;
}

LoopTrial RegionPropagator::tryLoop(RunOp run, ArrayRef<Type> carried,
                                    ReshardPlanner &planner) {
  LoopTrial trial = {llvm::to_vector(carried)};
  llvm::SaveAndRestore trying(isTrial, true);
  ScopedDiagnosticHandler counter(run.getContext(), [&](Diagnostic &message) {
    trial.warnings += message.getSeverity() == DiagnosticSeverity::Warning;
  });
  trial.body = propagateCopy(run, run.getCallees().front(),
                             getArgumentTypes(run, carried));
  if (!trial.body)
    return trial;

  DenseSet<Value> invariants = findInvariants(run, trial.body);
  trial.seconds = addUpSeconds(trial.body, [&](Operation &op) {
    auto move = dyn_cast<RedistributeOp>(op);
    if (move && invariants.contains(move))
      return 1.0;
    if (move && isReduction(move))
      trial.reduced.insert(move.getInput().getType());
    return static_cast<double>(run.getTrips());
  });
  for (auto [init, type, next, result] :
       llvm::zip(run.getOutputs(), carried,
                 trial.body.front().back().getOperands(), run.getResults())) {
    auto last = next.getDefiningOp<RedistributeOp>();
    trial.yielded.push_back(last ? last.getInput().getType() : type);
    trial.seconds += secondsAfter(result, type, planner);
    if (!isa_and_present<linalg::FillOp, tensor::EmptyOp>(init.getDefiningOp()))
      trial.seconds += planner.seconds(init, init.getType(), type);
  }
  return trial;
}

LoopTrial RegionPropagator::chooseCarried(RunOp run, ReshardPlanner &planner) {
  SmallVector<LoopTrial, 0> trials;
  size_t best = 0;
  auto consider = [&](const SmallVector<Type> &carried) {
    if (trials.size() == maxTrials ||
        llvm::is_contained(
            llvm::map_range(trials, std::mem_fn(&LoopTrial::carried)), carried))
      return;
    trials.push_back(tryLoop(run, carried, planner));
    if (trials.back().isBetterThan(trials[best]))
      best = trials.size() - 1;
  };
  consider(llvm::to_vector(run.getOutputs().getTypes()));
  for (size_t round = 1; round == trials.size() && round < maxRounds; ++round)
    if (trials.back().body)
      consider(SmallVector<Type>(trials.back().yielded));

  // Each tensor may also do better with a layout of its own.
  for (auto [index, init] : llvm::enumerate(run.getOutputs())) {
    auto type = cast<RankedTensorType>(init.getType());
    SetVector<Type> options;
    for (const LoopTrial &trial : trials) {
      options.insert(trial.carried[index]);
      if (trial.body)
        options.insert(trial.yielded[index]);
      for (Type partial : trial.reduced)
        if (getPlainType(partial) == getPlainType(type))
          options.insert(partial);
    }
    for (Type option : options) {
      SmallVector<Type> carried = trials[best].carried;
      carried[index] = option;
      consider(carried);
    }
  }
  return trials[best];
}

FailureOr<SmallVector<Type>>
RegionPropagator::placeLoop(RunOp run, ReshardPlanner &planner) {
  LoopTrial best = chooseCarried(run, planner);
  // The trials have kept their messages and remarks to themselves.
  if (!isTrial || best.warnings > 0)
    best.body = propagateCopy(run, run.getCallees().front(),
                              getArgumentTypes(run, best.carried));
  if (!best.body)
    return failure();
  hoistInvariantMoves(run, best.body);
  run.setCallee(best.body.getName());
  secondsOfRuns[best.body.getNameAttr()] = best.seconds;
  return best.carried;
}

FailureOr<SmallVector<Type>>
RegionPropagator::placeBranch(RunOp run, ReshardPlanner &planner) {
  SmallVector<func::FuncOp, 2> sides;
  for (StringAttr name : run.getCallees())
    if (!sides.emplace_back(
            propagateCopy(run, name, run.getInputs().getTypes())))
      return failure();

  SmallVector<Type> types;
  for (OpResult result : run.getResults().take_front(run.getOutputs().size())) {
    auto given = llvm::map_to_vector(sides, [&](func::FuncOp side) {
      return side.getResultTypes()[result.getResultNumber()];
    });
    // Each side is taken half of the time.
    auto secondsFor = [&](Type type) {
      return secondsAfter(result, type, planner) +
             ((planner.seconds(result, given[0], type) +
               planner.seconds(result, given[1], type)) /
              2);
    };
    types.push_back(std::ranges::min(given, {}, secondsFor));
  }

  double seconds = 0;
  for (func::FuncOp side : sides) {
    Operation *end = side.front().getTerminator();
    OpBuilder builder(end);
    Shapes shapes(side);
    for (auto [use, type] : llvm::zip(end->getOpOperands(), types)) {
      if (use.get().getType() == type)
        continue;
      Value remade = rematerialize(builder, use.get(),
                                   cast<RankedTensorType>(type), shapes);
      use.set(remade ? remade
                     : RedistributeOp::create(
                           builder, run.getLoc(), type, use.get(),
                           builder.getStringAttr(
                               "both sides of a branch give one layout")));
    }
    updateSignature(side);
    seconds += addUpSeconds(side, [](Operation &) { return 0.5; });
  }
  run.setCallee(sides.front().getName());
  run.setOtherwise(sides.back().getName());
  secondsOfRuns[sides.front().getNameAttr()] = seconds;
  return types;
}

LogicalResult RegionPropagator::propagateBody(func::FuncOp function) {
  auto place = [&](Operation *op, Shapes &shapes,
                   ReshardPlanner &planner) -> LogicalResult {
    auto run = cast<RunOp>(op);
    if (llvm::any_of(run->getOperandTypes(), llvm::IsaPred<MemRefType>))
      return run.emitOpError("must be on tensors in a global graph");
    FailureOr<SmallVector<Type>> types =
        run.isLoop() ? placeLoop(run, planner) : placeBranch(run, planner);
    if (failed(types))
      return failure();
    ImplicitLocOpBuilder b(run.getLoc(), run);
    for (auto [output, type] : llvm::zip_equal(run.getOutputsMutable(), *types))
      output.set(RedistributeOp::create(
          b, type, output.get(),
          b.getStringAttr("the layout in which a loop carries a tensor")));
    llvm::append_range(*types, run.getScalarResults().getTypes());
    runOnShards(run, *types, shapes);
    return success();
  };
  return propagate(function, {place, isTrial});
}

void RegionPropagator::keepChosenCopies() {
  SmallVector<RunOp> runs;
  auto collectRuns = [&](func::FuncOp function) {
    function.walk([&](RunOp run) { runs.push_back(run); });
  };
  llvm::for_each(llvm::make_filter_range(module.getOps<func::FuncOp>(),
                                         std::not_fn(flow::isRegion)),
                 collectRuns);
  DenseSet<Operation *> chosen;
  for (size_t done = 0; done < runs.size(); ++done) {
    RunOp run = runs[done];
    for (auto [side, name] : llvm::enumerate(run.getCallees())) {
      auto callee = symbols.lookup<func::FuncOp>(name);
      chosen.insert(callee);
      collectRuns(callee);
      callee.setSymNameAttr(originals.lookup_or(callee, name));
      if (side == 0)
        run.setCallee(callee.getName());
      else
        run.setOtherwise(callee.getName());
    }
  }
  for (auto function :
       llvm::filter_to_vector(module.getOps<func::FuncOp>(), flow::isRegion))
    if (!chosen.contains(function))
      function.erase();
}

namespace {
struct PropagateRegionsPass
    : dtensor::impl::PropagateRegionsPassBase<PropagateRegionsPass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    auto entries = llvm::filter_to_vector(
        module.getOps<func::FuncOp>(), [](func::FuncOp function) {
          return isGlobalGraph(function) && !flow::isRegion(function) &&
                 !function.getOps<RunOp>().empty();
        });
    if (entries.empty())
      return markAllAnalysesPreserved();
    if (failed(flow::verifyNesting(module)))
      return signalPassFailure();
    RegionPropagator propagator(module);
    for (func::FuncOp entry : entries)
      if (failed(propagator.propagateBody(entry)))
        return signalPassFailure();
    propagator.keepChosenCopies();
  }
};
} // namespace

//===- AutoPlan.cpp - Finding a plan, and estimating one ------------------===//

#include "AutoPlan/Estimate.h"
#include "AutoPlan/Search.h"
#include "AutoPlan/Wildcards.h"
#include "Graph.h"
#include "Plan/PlanEntries.h"
#include "dtensor/Dialect/DTensor/IR/Limits.h"
#include "dtensor/Dialect/DTensor/Transforms/Passes.h"
#include "llvm/Support/FormatVariadic.h"

#include <cmath>

namespace mlir::dtensor {
#define GEN_PASS_DEF_AUTOPLANPASS
#define GEN_PASS_DEF_ESTIMATEPLANPASS
#include "dtensor/Dialect/DTensor/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

/// Returns the one graph of `module`, which must be as it was exported.
static FailureOr<func::FuncOp> findGraph(ModuleOp module) {
  auto graphs =
      llvm::filter_to_vector(module.getOps<func::FuncOp>(), isGlobalGraph);
  if (graphs.size() != 1)
    return emitError(module.getLoc())
           << "a plan is found for one public function, but there are "
           << graphs.size();
  func::FuncOp graph = graphs.front();
  if (graph->hasAttr(attr_names::mesh))
    return emitError(graph.getLoc())
           << "the boundaries of '" << graph.getName()
           << "' have been inserted; plan the graph as it was exported";
  if (module.getOps<PlanOp>().empty())
    return emitError(graph.getLoc())
           << "the graph has no plan to name its mesh; first run "
              "--dtensor-apply-plan=mesh=tp=2, or the like";
  WalkResult walk = graph.walk([](Operation *op) -> WalkResult {
    if (isa<func::CallOp>(op))
      return op->emitOpError(
          "has not been inlined; run --dtensor-import first");
    if (isa<RegionBranchOpInterface>(op) && op->getNumRegions() > 0 &&
        llvm::any_of(op->getResultTypes(), llvm::IsaPred<TensorType>))
      return op->emitOpError("is a loop or a branch on tensors, whose cost "
                             "cannot be estimated; write its plan by hand");
    return WalkResult::advance();
  });
  if (walk.wasInterrupted() || failed(verifyLimits(module)))
    return failure();
  // The checks of the graph's form mark it, and it must stay unmarked.
  FailureOr<MeshAttr> mesh =
      resolveMesh(graph, (*module.getOps<PlanOp>().begin()).getMesh());
  graph->removeAttr(attr_names::mesh);
  if (failed(mesh))
    return failure();
  return graph;
}

/// With no call for the model itself, no plan entry can reach its results.
static void keepResultsWhole(func::FuncOp graph, MeshAttr mesh) {
  if (llvm::any_of(graph.getOps<CallOp>(),
                   [](CallOp call) { return call.getPath().empty(); }))
    return;
  for (auto [index, type] : llvm::enumerate(graph.getResultTypes())) {
    auto has = [&](StringRef name) { return graph.getResultAttr(index, name); };
    if (isUnplaced(type) &&
        llvm::none_of(ArrayRef<StringRef>{attr_names::layout, attr_names::state,
                                          attr_names::writes,
                                          attr_names::gradientOf},
                      has))
      graph.setResultAttr(index, attr_names::layout,
                          getLayoutAttr(getReplicatedType(type, mesh)));
  }
}

static std::string describeBytes(double bytes) {
  return llvm::formatv("{0:F0} bytes ({1:F2} GiB)", std::ceil(bytes),
                       bytes / (1 << 30));
}

namespace {
struct AutoPlanPass : dtensor::impl::AutoPlanPassBase<AutoPlanPass> {
  using Base::Base;

  void getDependentDialects(DialectRegistry &registry) const override {
    getEstimateDialects(registry);
  }

  void runOnOperation() override {
    FailureOr<func::FuncOp> graph = findGraph(getOperation());
    if (failed(graph) || failed(plan(*graph)))
      signalPassFailure();
  }

  LogicalResult plan(func::FuncOp graph) {
    if (memoryLimit < 0)
      return emitError(graph.getLoc()) << "memory-limit must not be negative";
    PlanOp plan = *getOperation().getOps<PlanOp>().begin();
    keepResultsWhole(graph, plan.getMesh());
    FailureOr<Excerpt> excerpt = Excerpt::create(graph);
    // Report the mistakes of the graph and of its own plan where they are.
    if (failed(excerpt) || failed(estimate(*excerpt)))
      return failure();
    excerpt->forgetPositions();

    PlanSpace space(*excerpt, mayGiveShards);
    double limit = memoryLimit ? static_cast<double>(memoryLimit) : HUGE_VAL;
    FailureOr<FoundPlan> found = searchPlans(space, limit);
    if (failed(found))
      return failure();
    if (found->cost.bytes > limit)
      return emitError(graph.getLoc())
             << "no plan fits in " << describeBytes(limit)
             << " a rank; the least that would do is "
             << describeBytes(found->cost.bytes);

    ModuleTree modules = findModules(getOperation());
    std::vector<PlanFileEntry> entries =
        addWildcards(space.getEntries(found->draft, modules), modules);
    for (const PlanFileEntry &entry : entries)
      if (failed(addEntry(plan, entry, modules)))
        return failure();
    if (output.empty())
      return success();
    llvm::Error error = llvm::writeToOutput(output, [&](raw_ostream &os) {
      writePlanFile(entries, os);
      return llvm::Error::success();
    });
    if (error)
      return emitError(UnknownLoc::get(&getContext()))
             << "cannot write the plan: " << toString(std::move(error));
    return success();
  }
};

struct EstimatePlanPass
    : dtensor::impl::EstimatePlanPassBase<EstimatePlanPass> {
  void getDependentDialects(DialectRegistry &registry) const override {
    getEstimateDialects(registry);
  }

  void runOnOperation() override {
    markAllAnalysesPreserved();
    FailureOr<func::FuncOp> graph = findGraph(getOperation());
    if (failed(graph))
      return signalPassFailure();
    FailureOr<Excerpt> excerpt = Excerpt::create(*graph);
    if (failed(excerpt))
      return signalPassFailure();
    FailureOr<StepCost> cost = estimate(*excerpt);
    if (failed(cost))
      return signalPassFailure();
    emitRemark(graph->getLoc())
        << llvm::formatv("an estimated {0:e6} s a step, and {1} a rank",
                         cost->seconds, describeBytes(cost->bytes));
  }
};
} // namespace

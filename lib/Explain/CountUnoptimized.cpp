//===- CountUnoptimized.cpp - The collectives that a plan asks for --------===//
//
// Counts the collectives that a graph would have with the optimizations off,
// for comparison in a report. It partitions a temporary copy of the module.
//
//===----------------------------------------------------------------------===//

#include "MemoryUse.h"
#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Dialect/DTensor/Transforms/Passes.h"
#include "dtensor/Dialect/Flow/IR/Flow.h"
#include "dtensor/Dialect/Utils/Remarks.h"
#include "dtensor/Explain/Passes.h"
#include "mlir/Pass/PassManager.h"
#include "llvm/ADT/ScopeExit.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_COUNTUNOPTIMIZEDPASS
#include "dtensor/Explain/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

/// A collective in a loop or a branch counts once.
static int64_t countCollectives(Operation *function, SymbolTable &symbols) {
  int64_t count = 0;
  function->walk([&](Operation *op) {
    count += isa<collective::StartOpInterface>(op);
    if (auto run = dyn_cast<flow::RunOp>(op))
      for (StringAttr callee : run.getCallees())
        count += countCollectives(symbols.lookup(callee), symbols);
  });
  return count;
}

namespace {
struct CountUnoptimized
    : dtensor::impl::CountUnoptimizedPassBase<CountUnoptimized> {
  using Base::Base;

  OpPassManager buildPipeline() const {
    OpPassManager pm(ModuleOp::getOperationName());
    pm.addPass(createSplitBackwardPass({entry, /*recompute=*/false}));
    OpPassManager &graph = pm.nest<func::FuncOp>();
    graph.addPass(createSimplifyPass(
        {.postpone = false, .widen = false, .hoist = false, .share = false}));
    graph.addPass(createPlanMovesPass());
    graph.addPass(createPartitionPass());
    return pm;
  }

  void getDependentDialects(DialectRegistry &registry) const override {
    buildPipeline().getDependentDialects(registry);
  }

  void runOnOperation() override {
    // A pass may run a pipeline only on IR nested in its own op, so the copy
    // goes inside the module.
    ModuleOp copy = getOperation().clone();
    getOperation().push_back(copy);
    llvm::scope_exit erase([&] { copy.erase(); });
    for (auto function : copy.getOps<func::FuncOp>())
      function->removeAttr(explainedAttrName);
    OpPassManager pm = buildPipeline();
    if (failed(runPipeline(pm, copy)) || failed(flow::verifyNesting(copy)))
      return signalPassFailure();

    SymbolTable symbols(copy);
    for (auto function : copy.getOps<func::FuncOp>()) {
      if (!function->hasAttr(attr_names::perRank) || flow::isRegion(function))
        continue;
      startRemark("dtensor-unoptimized", function.getLoc(), function)
          << remark::metric("Phase", getPhase(function))
          << remark::metric("Collectives", countCollectives(function, symbols));
    }
    markAllAnalysesPreserved();
  }
};
} // namespace

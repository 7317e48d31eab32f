//===- Pipelines.cpp - The passes in their working order ------------------===//

#include "dtensor/Pipelines/Pipelines.h"

#include "dtensor/Dialect/DTensor/Transforms/Passes.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Pass/PassRegistry.h"
#include "mlir/Transforms/Passes.h"

namespace mlir::dtensor {

void buildSpmdPipeline(OpPassManager &pm, StringRef entry) {
  // No upstream pass may fold before partitioning, so the inliner runs none.
  pm.addPass(createInlinerPass({}, [](OpPassManager &) {}));
  pm.addPass(createSymbolDCEPass());
  pm.addPass(createInsertBoundariesPass());
  pm.addNestedPass<func::FuncOp>(createNormalizePass());
  pm.addNestedPass<func::FuncOp>(createPropagatePass());
  pm.addPass(createSplitBackwardPass({entry.str()}));
  OpPassManager &graph = pm.nest<func::FuncOp>();
  graph.addPass(createSimplifyPass());
  graph.addPass(createPlanMovesPass());
  graph.addPass(createPartitionPass());
  graph.addPass(createCSEPass());
}

void registerPipelines() {
  PassPipelineRegistration<>(
      "dtensor-spmd", "Turns an exported graph into the per-rank program",
      [](OpPassManager &pm) { buildSpmdPipeline(pm); });
}

} // namespace mlir::dtensor

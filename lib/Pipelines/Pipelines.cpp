//===- Pipelines.cpp - The passes in their working order ------------------===//

#include "dtensor/Pipelines/Pipelines.h"

#include "dtensor/Dialect/DTensor/Transforms/Passes.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Pass/PassRegistry.h"
#include "mlir/Transforms/Passes.h"

namespace mlir::dtensor {

void buildSpmdPipeline(OpPassManager &pm) {
  // No upstream pass may fold before partitioning, so the inliner runs none.
  pm.addPass(createInlinerPass({}, [](OpPassManager &) {}));
  pm.addPass(createSymbolDCEPass());
  pm.addPass(createInsertBoundariesPass());
  OpPassManager &graph = pm.nest<func::FuncOp>();
  graph.addPass(createNormalizePass());
  graph.addPass(createPropagatePass());
  graph.addPass(createSimplifyPass());
  graph.addPass(createPlanMovesPass());
  graph.addPass(createPartitionPass());
  graph.addPass(createCSEPass());
}

void registerPipelines() {
  PassPipelineRegistration<>(
      "dtensor-spmd", "Turns an exported graph into the per-rank program",
      buildSpmdPipeline);
}

} // namespace mlir::dtensor

//===- Pipelines.cpp - The passes in their working order ------------------===//

#include "dtensor/Pipelines/Pipelines.h"

#include "dtensor/Dialect/DTensor/Transforms/Passes.h"
#include "mlir/Pass/PassRegistry.h"

namespace mlir::dtensor {

void buildSpmdPipeline(OpPassManager &pm) {}

void registerPipelines() {
  PassPipelineRegistration<>(
      "dtensor-spmd", "Turns an exported graph into the per-rank program",
      buildSpmdPipeline);
}

} // namespace mlir::dtensor

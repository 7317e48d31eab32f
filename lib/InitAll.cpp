//===- InitAll.cpp - Everything that a tool registers ---------------------===//

#include "dtensor/InitAll.h"

#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Dialect/Compute/IR/Compute.h"
#include "dtensor/Dialect/DTensor/Transforms/Passes.h"
#include "dtensor/Pipelines/Pipelines.h"

namespace mlir::dtensor {

void registerDialects(DialectRegistry &registry) {
  registry.insert<DTensorDialect, collective::CollectiveDialect,
                  compute::ComputeDialect>();
}

void registerPasses() {
  registerShardingPasses();
  registerPipelines();
}

} // namespace mlir::dtensor

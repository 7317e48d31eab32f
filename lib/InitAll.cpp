//===- InitAll.cpp - Everything that a tool registers ---------------------===//

#include "dtensor/InitAll.h"

#include "dtensor/Conversion/Passes.h"
#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Dialect/Collective/Transforms/Passes.h"
#include "dtensor/Dialect/Compute/IR/Compute.h"
#include "dtensor/Dialect/Compute/Transforms/Passes.h"
#include "dtensor/Dialect/DTensor/Import/Passes.h"
#include "dtensor/Dialect/DTensor/Transforms/Passes.h"
#include "dtensor/Dialect/Flow/IR/Flow.h"
#include "dtensor/Dialect/Flow/Transforms/Passes.h"
#include "dtensor/Dialect/Kernel/IR/Kernel.h"
#include "dtensor/Dialect/Kernel/Transforms/Passes.h"
#include "dtensor/Dialect/Program/IR/Program.h"
#include "dtensor/Explain/Passes.h"
#include "dtensor/Pipelines/Pipelines.h"
#include "dtensor/Pipelines/Targets.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::dtensor {

void registerDialects(DialectRegistry &registry) {
  registry.insert<DTensorDialect, collective::CollectiveDialect,
                  compute::ComputeDialect, flow::FlowDialect,
                  kernel::KernelDialect, program::ProgramDialect>();
  // Bytecode does not load a dialect for the names of attributes, and those of
  // ours on a function would go unverified.
  registry.addExtension(+[](MLIRContext *context, func::FuncDialect *) {
    context->loadDialect<DTensorDialect>();
  });
  registerBufferizationModels(registry);
  flow::registerBufferizationModel(registry);
  registerTmTensorSyntax(registry);
}

void registerPasses() {
  registerImportPasses();
  flow::registerFlowPasses();
  registerShardingPasses();
  collective::registerSchedulePasses();
  registerBufferPasses();
  registerKernelPasses();
  registerCodegenPasses();
  registerExplainPasses();
  registerPipelines();
  registerTargetPipelines();
}

} // namespace mlir::dtensor

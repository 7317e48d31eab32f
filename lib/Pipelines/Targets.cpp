//===- Targets.cpp - From an exported graph to a program ------------------===//

#include "dtensor/Pipelines/Targets.h"

#include "dtensor/Conversion/Passes.h"
#include "dtensor/Dialect/Compute/Transforms/Passes.h"
#include "dtensor/Pipelines/Pipelines.h"
#include "mlir/Conversion/AffineToStandard/AffineToStandard.h"
#include "mlir/Pass/PassRegistry.h"
#include "mlir/Transforms/Passes.h"

using namespace mlir;

/// From the per-rank program to fused ops on planned buffers.
static void buildBufferPipeline(OpPassManager &pm) {
  using namespace dtensor;
  pm.addNestedPass<func::FuncOp>(createResolveSizesPass());
  pm.addNestedPass<func::FuncOp>(createCanonicalizerPass());
  pm.addNestedPass<func::FuncOp>(createCSEPass());
  pm.addNestedPass<func::FuncOp>(createDecomposePass());
  pm.addNestedPass<func::FuncOp>(createFusePass());
  pm.addPass(createBufferizePass());
  pm.addNestedPass<func::FuncOp>(createLowerAffinePass());
  pm.addNestedPass<func::FuncOp>(createPlanMemoryPass());
}

void dtensor::buildCpuPipeline(OpPassManager &pm, int64_t vectorBits) {
  buildSpmdPipeline(pm);
  buildBufferPipeline(pm);
  pm.addPass(createEmitCpuPass({vectorBits}));
  pm.addPass(createCpuMathPass());
  pm.addPass(createLowerToLLVMPass());
}

void dtensor::buildGpuPipeline(OpPassManager &pm, StringRef chip) {
  buildSpmdPipeline(pm);
  buildBufferPipeline(pm);
  pm.addPass(createEmitGpuPass({chip.str()}));
  pm.addPass(createLowerToLLVMPass());
  pm.addPass(createAssembleKernelsPass());
}

namespace {
struct GpuOptions : PassPipelineOptions<GpuOptions> {
  Option<std::string> chip{*this, "chip",
                           llvm::cl::desc("The GPU's architecture"),
                           llvm::cl::init(dtensor::EmitGpuPassOptions().chip)};
};
} // namespace

void dtensor::registerTargetPipelines() {
  PassPipelineRegistration<>("dtensor-to-buffers",
                             "Fuses the per-rank program and plans its buffers",
                             buildBufferPipeline);
  PassPipelineRegistration<>(
      "dtensor-to-cpu", "Turns an exported graph into a program for this CPU",
      [](OpPassManager &pm) { buildCpuPipeline(pm); });
  PassPipelineRegistration<GpuOptions>(
      "dtensor-to-gpu",
      "Turns an exported graph into a program for an NVIDIA GPU",
      [](OpPassManager &pm, const GpuOptions &options) {
        buildGpuPipeline(pm, options.chip);
      });
}

//===- Targets.cpp - From an exported graph to a program ------------------===//

#include "dtensor/Pipelines/Targets.h"

#include "dtensor/Conversion/Passes.h"
#include "dtensor/Dialect/Compute/Transforms/Passes.h"
#include "dtensor/Dialect/Kernel/Transforms/Passes.h"
#include "dtensor/Pipelines/Pipelines.h"
#include "mlir/Conversion/AffineToStandard/AffineToStandard.h"
#include "mlir/Pass/PassRegistry.h"
#include "mlir/Transforms/Passes.h"

using namespace mlir;

/// From the per-rank program to fused ops on planned buffers.
static void buildBufferPipeline(OpPassManager &pm, bool isForGpu = false) {
  using namespace dtensor;
  pm.addNestedPass<func::FuncOp>(createResolveSizesPass());
  pm.addNestedPass<func::FuncOp>(createCanonicalizerPass());
  pm.addNestedPass<func::FuncOp>(createCSEPass());
  pm.addNestedPass<func::FuncOp>(createFoldTransposesPass());
  if (isForGpu) {
    pm.addNestedPass<func::FuncOp>(createTileGroupsPass());
    pm.addNestedPass<func::FuncOp>(createOrderFloatsPass());
  }
  pm.addNestedPass<func::FuncOp>(createDecomposePass());
  if (isForGpu)
    pm.addNestedPass<func::FuncOp>(createSinkScalarsPass());
  pm.addNestedPass<func::FuncOp>(createFusePass());
  pm.addPass(createBufferizePass());
  if (isForGpu) {
    pm.addNestedPass<func::FuncOp>(createSortScattersPass());
    pm.addNestedPass<func::FuncOp>(createFuseEpiloguesPass());
    pm.addNestedPass<func::FuncOp>(createFuseRowsPass());
  }
  pm.addNestedPass<func::FuncOp>(createLowerAffinePass());
  pm.addNestedPass<func::FuncOp>(createPlanMemoryPass());
}

void dtensor::buildCpuPipeline(OpPassManager &pm, int64_t vectorBits,
                               StringRef entry) {
  buildSpmdPipeline(pm, entry);
  buildBufferPipeline(pm);
  pm.addPass(createEmitCpuPass({vectorBits}));
  pm.addPass(createCpuMathPass({vectorBits}));
  pm.addPass(createLowerToLLVMPass());
}

void dtensor::buildGpuPipeline(OpPassManager &pm, StringRef chip,
                               StringRef entry, StringRef deviceCode,
                               bool decomposeAttention) {
  buildSpmdPipeline(pm, entry);
  pm.addNestedPass<func::FuncOp>(
      createDecomposeAttentionPass({/*onlyF64=*/!decomposeAttention}));
  buildBufferPipeline(pm, /*isForGpu=*/true);
  pm.addPass(createEmitGpuPass({chip.str()}));
  pm.addPass(createLowerToLLVMPass());
  pm.addPass(createAssembleKernelsPass({deviceCode.str()}));
}

namespace {
struct BufferOptions : PassPipelineOptions<BufferOptions> {
  Option<bool> isForGpu{*this, "gpu",
                        llvm::cl::desc("Add the steps that the GPU needs")};
};

template <typename Derived>
struct EntryOptions : PassPipelineOptions<Derived> {
  detail::PassOptions::Option<std::string> entry{
      *this, "entry",
      llvm::cl::desc("'forward', or the 'backward' of a joint graph"),
      llvm::cl::init("forward")};
};

struct CpuOptions : EntryOptions<CpuOptions> {};

struct GpuOptions : EntryOptions<GpuOptions> {
  Option<std::string> chip{*this, "chip",
                           llvm::cl::desc("The GPU's architectures"),
                           llvm::cl::init(dtensor::EmitGpuPassOptions().chip)};
  Option<std::string> deviceCode{
      *this, "device-code",
      llvm::cl::desc("The form of the kernels: fatbin, ptx or llvm"),
      llvm::cl::init(dtensor::AssembleKernelsPassOptions().deviceCode)};
  Option<bool> decomposeAttention{
      *this, "decompose-attention",
      llvm::cl::desc("Need no attention kernel from the program's caller")};
};
} // namespace

void dtensor::registerTargetPipelines() {
  PassPipelineRegistration<BufferOptions>(
      "dtensor-to-buffers", "Fuses the per-rank program and plans its buffers",
      [](OpPassManager &pm, const BufferOptions &options) {
        buildBufferPipeline(pm, options.isForGpu);
      });
  PassPipelineRegistration<CpuOptions>(
      "dtensor-to-cpu", "Turns an exported graph into a program for this CPU",
      [](OpPassManager &pm, const CpuOptions &options) {
        buildCpuPipeline(pm, /*vectorBits=*/0, options.entry);
      });
  PassPipelineRegistration<GpuOptions>(
      "dtensor-to-gpu",
      "Turns an exported graph into a program for an NVIDIA GPU",
      [](OpPassManager &pm, const GpuOptions &options) {
        buildGpuPipeline(pm, options.chip, options.entry, options.deviceCode,
                         options.decomposeAttention);
      });
}

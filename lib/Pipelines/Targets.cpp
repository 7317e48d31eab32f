//===- Targets.cpp - From an exported graph to a program ------------------===//

#include "dtensor/Pipelines/Targets.h"

#include "dtensor/Conversion/Passes.h"
#include "dtensor/Dialect/Collective/Transforms/Passes.h"
#include "dtensor/Dialect/Compute/Transforms/Passes.h"
#include "dtensor/Dialect/Flow/Transforms/Passes.h"
#include "dtensor/Dialect/Kernel/Transforms/Passes.h"
#include "dtensor/Explain/Passes.h"
#include "dtensor/Runtime/ProgramABI.h"
#include "mlir/Conversion/AffineToStandard/AffineToStandard.h"
#include "mlir/Pass/PassRegistry.h"
#include "mlir/Transforms/Passes.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using namespace mlir::dtensor;

/// Their instruction for the tensor cores came with sm_80.
static bool hasSkinnyMatmuls(const PipelineOptions &options) {
  return options.isForGpu() &&
         llvm::all_of(llvm::split(options.chip, ','), [](StringRef chip) {
           return chip.compare_numeric("sm_80") >= 0;
         });
}

/// From the per-rank program to fused ops on planned buffers.
static void buildBufferPipeline(OpPassManager &pm,
                                const PipelineOptions &options) {
  pm.addNestedPass<func::FuncOp>(createLowerConvolutionsPass(
      {options.isForGpu() && options.isEnabled(Switch::CudnnConvolutions)}));
  pm.addNestedPass<func::FuncOp>(createResolveSizesPass());
  // FoldConcatsOfFill is disabled because it infers a new result type, which
  // can differ from the original one.
  pm.addNestedPass<func::FuncOp>(createCanonicalizerPass(
      {}, /*disabledPatterns=*/{"(anonymous namespace)::FoldConcatsOfFill"}));
  pm.addNestedPass<func::FuncOp>(createCSEPass());
  pm.addNestedPass<func::FuncOp>(createShrinkScattersPass());
  if (options.isForGpu())
    pm.addNestedPass<func::FuncOp>(createNarrowResultsPass());
  if (options.isForGpu() && options.isEnabled(Switch::Indexing))
    pm.addNestedPass<func::FuncOp>(createSortByCountingPass());
  if (options.isEnabled(Switch::Transposes))
    pm.addNestedPass<func::FuncOp>(createFoldTransposesPass());
  if (options.isForGpu())
    pm.addNestedPass<func::FuncOp>(createOrderFloatsPass());
  if (options.isEnabled(Switch::Fuse))
    pm.addNestedPass<func::FuncOp>(createFoldReshapesPass());
  // Without fusion, splitting ops into slices would only make more kernels.
  bool fusesSlices =
      options.isEnabled(Switch::Pieces) && options.isEnabled(Switch::Fuse);
  if (fusesSlices) {
    pm.addNestedPass<func::FuncOp>(createSinkConcatsPass({options.isForGpu()}));
    pm.addNestedPass<func::FuncOp>(createCSEPass());
  }
  pm.addNestedPass<func::FuncOp>(createDecomposePass());
  if (options.isForGpu())
    pm.addNestedPass<func::FuncOp>(createSinkScalarsPass());
  if (options.isEnabled(Switch::Fuse))
    pm.addNestedPass<func::FuncOp>(createFusePass({options.isForGpu()}));
  if (options.isEnabled(Switch::Fuse) && options.isEnabled(Switch::Indexing))
    pm.addNestedPass<func::FuncOp>(createFuseGathersPass());
  // Fusion reveals more indices that repeat.
  pm.addNestedPass<func::FuncOp>(createShrinkScattersPass());
  if (options.isEnabled(Switch::SkinnyMatmuls) && hasSkinnyMatmuls(options))
    pm.addNestedPass<func::FuncOp>(createFormSkinnyMatmulsPass());
  if (options.isForGpu() && options.isEnabled(Switch::Fuse))
    pm.addNestedPass<func::FuncOp>(createFormScattersPass());
  pm.addNestedPass<func::FuncOp>(createFormDispatchesPass(
      {options.isForGpu(), options.isEnabled(Switch::Fuse),
       options.isEnabled(Switch::Rows), fusesSlices,
       options.isEnabled(Switch::Epilogues)}));
  pm.addNestedPass<func::FuncOp>(
      createChooseStrategiesPass({options.isForGpu()}));
  pm.addNestedPass<func::FuncOp>(createGroupDispatchesPass(
      {options.isEnabled(Switch::SharedProducts),
       options.isForGpu() && options.isEnabled(Switch::SideBySide)}));
  pm.addNestedPass<func::FuncOp>(createPrepareUpdatesPass());
  pm.addPass(createBufferizePass());
  if (options.isForGpu())
    pm.addNestedPass<func::FuncOp>(createSortScattersPass());
  pm.addNestedPass<func::FuncOp>(createLowerAffinePass());
  // The remaining passes rely on the order of the ops, so no pass may change
  // it from here on.
  if (options.isEnabled(Switch::InPlace))
    pm.addNestedPass<func::FuncOp>(createAliasResultsPass());
  // Each group of releases calls back into the program's caller, which may
  // stall a GPU. So a GPU program gets only a few groups.
  if (options.isEnabled(Switch::ReleaseSaved))
    pm.addNestedPass<func::FuncOp>(
        createReleaseSavedPass({/*maxStages=*/options.isForGpu() ? 4U : 0U}));
  pm.addPass(flow::createInlinePass());
  if (options.isForGpu() && options.isEnabled(Switch::Peers))
    pm.addNestedPass<func::FuncOp>(collective::createFormExchangesPass());
  bool registers =
      options.isForGpu() && options.isEnabled(Switch::RegisteredBuffers);
  pm.addNestedPass<func::FuncOp>(createPlanMemoryPass(
      {options.isForGpu(), registers ? DTENSOR_MIN_REGISTERED_BYTES : 0}));
}

/// Builds all the passes that come before code generation.
static void buildPlanningPipeline(OpPassManager &pm,
                                  const PipelineOptions &options) {
  PipelineOptions compiled = options;
  compiled.needsSupportedOps = true;
  buildSpmdPipeline(pm, compiled);
  if (options.isForGpu())
    pm.addNestedPass<func::FuncOp>(createDecomposeAttentionPass(
        {/*onlyF64=*/!options.decomposeAttention}));
  buildBufferPipeline(pm, options);
}

static void buildCpuEmission(OpPassManager &pm, int64_t vectorBits) {
  pm.addPass(createOutlineCpuPass({vectorBits}));
  pm.addPass(createConvertProgramPass());
}

static void buildGpuEmission(OpPassManager &pm, const std::string &chip) {
  pm.addPass(createOutlineGpuPass({chip}));
  pm.addPass(createAssignStreamsPass());
  pm.addPass(createConvertProgramPass());
}

static void buildCpuBackend(OpPassManager &pm, const PipelineOptions &options) {
  buildCpuEmission(pm, options.vectorBits);
  pm.addPass(createCpuMathPass({options.vectorBits}));
  pm.addPass(createLowerToLLVMPass());
}

static void buildGpuBackend(OpPassManager &pm, const PipelineOptions &options) {
  buildGpuEmission(pm, options.chip);
  pm.addPass(createLowerToLLVMPass());
  pm.addPass(createAssembleKernelsPass({options.deviceCode}));
}

void dtensor::buildTargetPipeline(OpPassManager &pm,
                                  const PipelineOptions &options) {
  buildPlanningPipeline(pm, options);
  if (options.isForGpu())
    buildGpuBackend(pm, options);
  else
    buildCpuBackend(pm, options);
}

void dtensor::buildExplainPipeline(OpPassManager &pm,
                                   const PipelineOptions &options) {
  PipelineOptions explained = options;
  explained.explains = true;
  buildPlanningPipeline(pm, explained);
  pm.addPass(createEmitRemarksPass());
  if (options.isForGpu())
    pm.addPass(createListLaunchesPass());
}

namespace {
template <typename Derived>
struct EntryFlags : SwitchFlags<Derived> {
  PipelineOptions getOptions(Target target) const {
    PipelineOptions options = SwitchFlags<Derived>::getOptions(target);
    options.entry = entry;
    return options;
  }

  mlir::detail::PassOptions::Option<std::string> entry{
      *this, "entry",
      llvm::cl::desc("'forward', or the 'backward' of a joint graph"),
      llvm::cl::init(PipelineOptions().entry)};
};

struct CpuFlags : EntryFlags<CpuFlags> {};

struct GpuFlags : EntryFlags<GpuFlags> {
  Option<std::string> chip{*this, "chip",
                           llvm::cl::desc("The GPU's architectures"),
                           llvm::cl::init(PipelineOptions().chip)};
  Option<std::string> deviceCode{
      *this, "device-code",
      llvm::cl::desc("The format of the kernels: fatbin, ptx or llvm"),
      llvm::cl::init(PipelineOptions().deviceCode)};
  Option<bool> decomposeAttention{
      *this, "decompose-attention",
      llvm::cl::desc(
          "Spell attention as matmuls and a softmax, without cuDNN")};
};

struct EmitCpuFlags : PassPipelineOptions<EmitCpuFlags> {
  Option<int64_t> vectorBits{
      *this, "vector-bits",
      llvm::cl::desc("The width of a vector register; by default, this CPU's"),
      llvm::cl::init(0)};
};

struct EmitGpuFlags : PassPipelineOptions<EmitGpuFlags> {
  Option<std::string> chip{*this, "chip",
                           llvm::cl::desc("The GPU's architectures"),
                           llvm::cl::init(PipelineOptions().chip)};
};
} // namespace

void dtensor::registerTargetPipelines() {
  PassPipelineRegistration<EmitCpuFlags>(
      "dtensor-emit-cpu",
      "Turns the planned function into a program for this CPU",
      [](OpPassManager &pm, const EmitCpuFlags &flags) {
        buildCpuEmission(pm, flags.vectorBits);
      });
  PassPipelineRegistration<EmitGpuFlags>(
      "dtensor-emit-gpu",
      "Turns the planned function into a program for an NVIDIA GPU",
      [](OpPassManager &pm, const EmitGpuFlags &flags) {
        buildGpuEmission(pm, flags.chip);
      });
  PassPipelineRegistration<EitherTargetFlags>(
      "dtensor-to-buffers", "Fuses the per-rank program and plans its buffers",
      [](OpPassManager &pm, const EitherTargetFlags &flags) {
        buildBufferPipeline(pm, flags.getOptions());
      });
  PassPipelineRegistration<EitherTargetFlags>(
      "dtensor-explain",
      "Says in remarks what becomes of an exported graph; see --remarks-filter",
      [](OpPassManager &pm, const EitherTargetFlags &flags) {
        PipelineOptions options = flags.getOptions();
        options.entry.clear();
        buildExplainPipeline(pm, options);
      });
  PassPipelineRegistration<CpuFlags>(
      "dtensor-to-cpu", "Turns an exported graph into a program for this CPU",
      [](OpPassManager &pm, const CpuFlags &flags) {
        buildTargetPipeline(pm, flags.getOptions(Target::Cpu));
      });
  PassPipelineRegistration<GpuFlags>(
      "dtensor-to-gpu",
      "Turns an exported graph into a program for an NVIDIA GPU",
      [](OpPassManager &pm, const GpuFlags &flags) {
        PipelineOptions options = flags.getOptions(Target::Gpu);
        options.chip = flags.chip;
        options.deviceCode = flags.deviceCode;
        options.decomposeAttention = flags.decomposeAttention;
        buildTargetPipeline(pm, options);
      });
}

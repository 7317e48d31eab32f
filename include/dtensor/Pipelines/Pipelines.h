//===- Pipelines.h - The import and SPMD pipelines --------------*- C++ -*-===//

#ifndef DTENSOR_PIPELINES_PIPELINES_H
#define DTENSOR_PIPELINES_PIPELINES_H

#include "dtensor/Conversion/Passes.h"
#include "dtensor/Pipelines/Switches.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Pass/PassOptions.h"

namespace mlir::dtensor {

enum class Target : uint8_t { Cpu, Gpu };

struct PipelineOptions {
  bool isEnabled(Switch which) const {
    return !llvm::is_contained(disabled, getSwitchName(which));
  }
  bool isForGpu() const { return target == Target::Gpu; }

  Target target = Target::Cpu;
  /// Which function of a joint graph to keep: "forward", "backward" or
  /// "deferred". If it is empty the first two are kept, which code generation
  /// does not allow.
  std::string entry = "forward";
  /// The optimizations to leave out, by their names in Switches.def.
  std::vector<std::string> disabled = {};
  /// Whether to gather what remarks need; see buildExplainPipeline.
  bool explains = false;
  /// Whether to refuse the ops for which there is no code generation.
  bool needsSupportedOps = false;
  /// The tokens in a chunk of any head and its loss, or 0 to choose by size.
  unsigned lossChunk = 0;
  /// Whether the caller can keep redistributed weights; see `dtensor.kept`.
  bool keepsWeights = false;
  /// What replaces fields of the graph's cost model; see --dtensor-set-costs.
  std::string costFile = {};
  std::vector<std::string> links = {};

  /// The CPU's vector width, or 0 for that of the host.
  int64_t vectorBits = 0;

  /// Options for the GPU.
  std::string chip = OutlineGpuPassOptions().chip;
  std::string deviceCode = AssembleKernelsPassOptions().deviceCode;
  bool decomposeAttention = false;
};

/// The `disable` option, which the registered pipelines share.
template <typename Derived>
struct SwitchFlags : PassPipelineOptions<Derived> {
  PipelineOptions getOptions(Target target) const {
    return {.target = target, .disabled = {disable.begin(), disable.end()}};
  }

  mlir::detail::PassOptions::ListOption<std::string, SwitchNameParser> disable{
      *this, "disable", llvm::cl::desc(describeSwitches())};
};

/// The options of a pipeline that serves both the CPU and the GPU.
struct EitherTargetFlags : SwitchFlags<EitherTargetFlags> {
  PipelineOptions getOptions() const {
    return SwitchFlags::getOptions(isForGpu ? Target::Gpu : Target::Cpu);
  }

  Option<bool> isForGpu{*this, "gpu", llvm::cl::desc("Compile for the GPU")};
};

/// Inlines functions, and converts the ops of torch-mlir, TOSA and upstream's
/// shard dialect to ours. The SPMD pipeline starts with this one.
void buildImportPipeline(OpPassManager &pm);

/// Turns an exported graph into the program that every rank runs. A function
/// that is already per-rank is left alone.
void buildSpmdPipeline(OpPassManager &pm, const PipelineOptions &options = {});

void registerPipelines();

} // namespace mlir::dtensor

#endif // DTENSOR_PIPELINES_PIPELINES_H

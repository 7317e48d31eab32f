//===- Pipelines.h - The passes in their working order ----------*- C++ -*-===//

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
  /// The half of a joint graph to keep: "forward" or "backward". Both if it is
  /// empty, which only the per-rank program allows.
  std::string entry = "forward";
  /// Names from Switches.def.
  std::vector<std::string> disabled = {};
  /// Whether to gather what remarks need; see buildExplainPipeline.
  bool explains = false;

  /// For the CPU. 0 stands for this one's.
  int64_t vectorBits = 0;

  /// For the GPU.
  std::string chip = EmitGpuPassOptions().chip;
  std::string deviceCode = AssembleKernelsPassOptions().deviceCode;
  bool decomposeAttention = false;
};

/// The textual option that every registered pipeline has.
template <typename Derived>
struct SwitchFlags : PassPipelineOptions<Derived> {
  PipelineOptions getOptions(Target target) const {
    return {.target = target, .disabled = {disable.begin(), disable.end()}};
  }

  mlir::detail::PassOptions::ListOption<std::string, SwitchNameParser> disable{
      *this, "disable", llvm::cl::desc(describeSwitches())};
};

/// Those of a pipeline that serves either target.
struct EitherTargetFlags : SwitchFlags<EitherTargetFlags> {
  PipelineOptions getOptions() const {
    return SwitchFlags::getOptions(isForGpu ? Target::Gpu : Target::Cpu);
  }

  Option<bool> isForGpu{*this, "gpu", llvm::cl::desc("Compile for the GPU")};
};

/// Inlines functions, and converts what torch-mlir and upstream's shard dialect
/// write. The next pipeline starts with it.
void buildImportPipeline(OpPassManager &pm);

/// From an exported graph to the program that every rank runs. A function that
/// is per-rank already is left alone.
void buildSpmdPipeline(OpPassManager &pm, const PipelineOptions &options = {});

void registerPipelines();

} // namespace mlir::dtensor

#endif // DTENSOR_PIPELINES_PIPELINES_H

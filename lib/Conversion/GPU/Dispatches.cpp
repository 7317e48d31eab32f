//===- Dispatches.cpp - The GPU's kernels for dispatches ------------------===//

#include "GPU/Dispatches.h"

#include "GPU/Kernels.h"
#include "GPU/Skinny/SkinnyKernel.h"
#include "GPU/Skinny/UpdateKernel.h"
#include "Outline/LaunchWork.h"

using namespace mlir;
using namespace mlir::dtensor;

namespace {

class GpuDispatches final : public DispatchOutliner {
public:
  GpuDispatches(Outliner &outliner, Launcher &launcher, Exchanges &exchanges)
      : DispatchOutliner(outliner, /*hasEpilogues=*/true), launcher(launcher),
        exchanges(exchanges) {}

private:
  void emitNest(const LoopNest &nest) override {
    launcher.work = describeNest(nest, values);
    launchNest(launcher, nest);
  }

  LogicalResult emitRows(const RowNest &rows) override {
    launchRows(launcher, rows);
    return success();
  }

  program::MatmulOp emitGemm(const Gemm &gemm, Value bias,
                             Activation activation) override {
    return launcher.matmul(gemm, bias, activation);
  }

  LogicalResult emitPlanned(kernel::DispatchOp op) override {
    if (op.getStrategyAttr().getKind() == kernel::StrategyKind::Scatter)
      return launchShortScatter(launcher, op);
    return launchSkinnyMatmul(launcher, exchanges, op);
  }

  void sideBySide(int64_t threads, function_ref<void()> emit) override {
    launcher.sideBySide(threads ? threads : usualThreads, emit);
  }
  void inOrder(function_ref<void()> emit) override { launcher.inOrder(emit); }

  Launcher &launcher;
  Exchanges &exchanges;
};

} // namespace

std::unique_ptr<DispatchOutliner>
dtensor::addGpuDispatchPatterns(Outliner &outliner, Launcher &launcher,
                                Exchanges &exchanges) {
  return std::make_unique<GpuDispatches>(outliner, launcher, exchanges);
}

//===- OutlineGpu.cpp - Kernels and launches for an NVIDIA GPU ------------===//

#include "Codegen/RowKernels.h"
#include "GPU/Dispatches.h"
#include "GPU/Kernels.h"
#include "GPU/Skinny/GroupedKernel.h"
#include "Outline/LaunchWork.h"
#include "dtensor/Conversion/Passes.h"
#include "dtensor/Dialect/Flow/IR/Flow.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_OUTLINEGPUPASS
#define GEN_PASS_DEF_LISTLAUNCHESPASS
#include "dtensor/Conversion/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

/// The PTX version, times ten, that introduced each chip that CUDA 13 supports.
/// From sm_80 on it is at least 7.4, which has the cache hints for loads.
static constexpr std::pair<StringLiteral, int> chips[] = {
    {"sm_75", 70},  {"sm_80", 74},  {"sm_86", 74},  {"sm_87", 74},
    {"sm_89", 78},  {"sm_90", 78},  {"sm_100", 86}, {"sm_103", 88},
    {"sm_110", 90}, {"sm_120", 87}, {"sm_121", 88}};

/// Returns null if `chip` is invalid. A chip that is not in the list gets the
/// target of the newest listed chip before it.
static NVVM::NVVMTargetAttr getTarget(MLIRContext *context, StringRef chip) {
  unsigned number = 0;
  if (!chip.starts_with("sm_") ||
      chip.split('_').second.getAsInteger(10, number))
    return nullptr;
  for (auto [known, version] : llvm::reverse(chips))
    if (known.compare_numeric(chip) <= 0)
      return NVVM::NVVMTargetAttr::get(context, /*optLevel=*/3,
                                       "nvptx64-nvidia-cuda", known,
                                       "+ptx" + std::to_string(version));
  return nullptr;
}

namespace {

class GpuOutliner final : public Outliner {
public:
  GpuOutliner(func::FuncOp function, StringRef chip,
              ArrayRef<Attribute> targets)
      : Outliner(function, "gpu", chip),
        launcher(module, targets, host, *this, launches),
        exchanges(*this, launcher),
        dispatches(addGpuDispatchPatterns(*this, launcher, exchanges)),
        hasControlFlow(llvm::any_of(llvm::make_pointer_range(function.front()),
                                    flow::isRegion)) {
    using namespace compute;
    addRowPattern<TopKOp>([this](TopKOp op) { launchTopK(launcher, op); });
    addRowPattern<ScanOp>([this](ScanOp op) {
      if (!launchScan(launcher, op))
        launchRowByRow(op);
    });
    addRowPattern<ScatterOp>([this](ScatterOp op) {
      if (op.getUnique())
        launchUniqueScatter(launcher, op);
      else
        launchRowByRow(op);
    });
    addRowPattern<kernel::SortedScatterOp>([this](kernel::SortedScatterOp op) {
      launchSortedScatter(launcher, op);
    });
    addPattern<AttentionOp, AttentionBackwardOp, ConvolutionOp>(
        [this](Operation *op) { callLibrary(op); });
    addPattern<GroupedMatmulOp>([this](GroupedMatmulOp op) {
      return launchGroupedMatmul(launcher, op, [&] { callLibrary(op); });
    });
  }

private:
  /// Adds the pattern for an op that works on each row by itself.
  template <typename OpT, typename Pattern>
  void addRowPattern(Pattern pattern) {
    addPattern<OpT>([this, pattern](OpT op) {
      launcher.work = describeRowOp(op, values);
      pattern(op);
    });
  }

  void callLibrary(Operation *op) {
    if (launches.isEnabled())
      launches.add(describeLibraryOp(op, values, host));
    keep(op);
  }

  void launchRowByRow(Operation *op) {
    launchPoints(launcher, getRowLoops(op, values), op->getNumOperands(),
                 [&](CodeBuilder &builder, const Position &position) {
                   emitRow(builder, *this, op, position);
                 });
  }

  // A device assertion would destroy the CUDA context, so a kernel records the
  // first failed check in memory and continues. Threads may race to do so, but
  // each of them writes a check that did fail.
  void reportIf(CodeBuilder &builder, Value hasFailed, Operation *op,
                StringRef message) override {
    if (&builder == &host)
      return host.recordFailureIf(host, hasFailed, op, message);
    Type i64 = host.getI64Type();
    Value site = host.getSite(op, message);
    Value word = program::FailedCheckOp::create(host);
    builder.when(hasFailed, [&] {
      Value earlier = LLVM::LoadOp::create(builder, i64, word, alignof(int64_t),
                                           /*isVolatile=*/true);
      builder.when(builder.less(earlier, builder.i64(0)), [&] {
        LLVM::StoreOp::create(builder, site, word, alignof(int64_t),
                              /*isVolatile=*/true);
      });
    });
  }

  LogicalResult verifyHostAccess(Operation *op) override {
    if (!op->walk([](memref::LoadOp) {
             return WalkResult::interrupt();
           }).wasInterrupted())
      return success();
    // A condition or a bound may come from a tensor.
    if (hasControlFlow) {
      launcher.flushPrelude();
      return success();
    }
    return op->emitError(
        "the host of a GPU program cannot read a tensor's elements; "
        "run --dtensor-sink-scalars before --dtensor-bufferize");
  }

  void finishBlock() override { launcher.flushPrelude(); }

  /// The host's only loads so far are those of scalar code, from buffers.
  void finishBody() override {
    host.getFunction().walk([](LLVM::LoadOp load) {
      OpBuilder builder(load);
      load->replaceAllUsesWith(flow::ReadOp::create(
          builder, load.getLoc(), load.getType(), load.getAddr()));
      load.erase();
    });
  }

  Value buildIsMeasuring() override { return flow::MeasuringOp::create(host); }

  Launcher launcher;
  Exchanges exchanges;
  std::unique_ptr<DispatchOutliner> dispatches;
  bool hasControlFlow;
};

struct OutlineGpu : dtensor::impl::OutlineGpuPassBase<OutlineGpu> {
  using Base::Base;

  void getDependentDialects(DialectRegistry &registry) const override {
    Base::getDependentDialects(registry);
    registry.insert<flow::FlowDialect>();
  }

  void runOnOperation() override {
    SetVector<Attribute> targets;
    for (StringRef name : llvm::split(chip, ',')) {
      Attribute target = getTarget(&getContext(), name);
      if (!target) {
        emitError(getOperation().getLoc(), "unknown chip '")
            << name << "'; use one of "
            << llvm::join(llvm::make_first_range(chips), ", ")
            << ", or a later one";
        return signalPassFailure();
      }
      targets.insert(target);
    }
    func::FuncOp function = findProgram(getOperation()).value_or(nullptr);
    if (!function)
      return signalPassFailure();
    GpuOutliner outliner(function, chip, targets.getArrayRef());
    if (launchInfo)
      outliner.launches.enable();
    if (failed(outliner.run()))
      signalPassFailure();
  }
};

struct ListLaunches : dtensor::impl::ListLaunchesPassBase<ListLaunches> {
  void getDependentDialects(DialectRegistry &registry) const override {
    Base::getDependentDialects(registry);
    registry.insert<flow::FlowDialect>();
  }

  /// Works on a copy with one public function, because outlining replaces the
  /// module and accepts no others.
  LogicalResult listLaunchesOf(func::FuncOp planned) {
    OwningOpRef<ModuleOp> copy = getOperation().clone();
    for (auto other : llvm::make_early_inc_range(copy->getOps<func::FuncOp>()))
      if (other.isPublic() && other.getName() != planned.getName())
        other.erase();
    func::FuncOp function = findProgram(*copy).value_or(nullptr);
    if (!function)
      return failure();
    // The launches are the same for every chip.
    StringRef chip = chips[0].first;
    Attribute target = getTarget(&getContext(), chip);
    GpuOutliner outliner(function, chip, target);
    outliner.launches.enable();
    if (failed(outliner.run()))
      return failure();
    return emitLaunchRemarks(outliner.host.getFunction(), planned);
  }

  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>())
      if (function.isPublic() && !function.isExternal() &&
          failed(listLaunchesOf(function)))
        return signalPassFailure();
    markAllAnalysesPreserved();
  }
};

} // namespace

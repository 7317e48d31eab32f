//===- EmitGpu.cpp - A program for an NVIDIA GPU --------------------------===//

#include "GPU/Kernels.h"
#include "GPU/Matmuls.h"
#include "GPU/Streams.h"
#include "Outline/FusedMatmul.h"
#include "Outline/LaunchWork.h"
#include "Program/LibraryCalls.h"
#include "Program/ProgramEmitter.h"
#include "dtensor/Conversion/Passes.h"
#include "dtensor/Dialect/Utils/Generics.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_EMITGPUPASS
#define GEN_PASS_DEF_LISTLAUNCHESPASS
#include "dtensor/Conversion/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

/// The PTX version, times ten, that introduced each chip that CUDA 13 supports.
static constexpr std::pair<StringLiteral, int> chips[] = {
    {"sm_75", 70},  {"sm_80", 70},  {"sm_86", 71},  {"sm_87", 74},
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

class GpuEmitter final : public ProgramEmitter {
public:
  GpuEmitter(func::FuncOp function, StringRef chip, ArrayRef<Attribute> targets)
      : ProgramEmitter(function, "gpu", chip),
        launcher(module, targets, host, manifest, *this, kernels, launches),
        matmuls(host, manifest), streams(host, manifest) {}

private:
  void emitNest(const LoopNest &nest) override {
    launcher.work = describeNest(nest, getHostValues());
    launchNest(launcher, nest);
  }

  void emitRowByRow(Operation *op, ArrayRef<Loop> rows,
                    PointBody body) override {
    launchPoints(launcher, rows, op->getNumOperands(), body);
  }

  std::optional<LogicalResult> emitOwnCode(Operation *op) override {
    if (auto rows = dyn_cast<kernel::RowsOp>(op))
      return emitRows(rows);
    if (!isa<compute::TopKOp, compute::ScanOp, compute::ScatterOp,
             kernel::SortedScatterOp>(op))
      return std::nullopt;
    // Set this before any early return, since `emitRowByRow` also uses it.
    launcher.work = describeRowOp(op, getHostValues());
    if (auto topK = dyn_cast<compute::TopKOp>(op))
      launchTopK(launcher, topK);
    else if (auto scatter = dyn_cast<kernel::SortedScatterOp>(op))
      launchSortedScatter(launcher, scatter);
    else if (auto scan = dyn_cast<compute::ScanOp>(op);
             !scan || !launchScan(launcher, scan))
      return std::nullopt;
    return success();
  }

  LogicalResult emitRows(kernel::RowsOp op) {
    auto sweeps = llvm::to_vector(op.getBody()->getOps<linalg::GenericOp>());
    if (llvm::any_of(sweeps, isMatmul))
      return emitFusedMatmul(sweeps);
    FailureOr<RowNest> rows = RowNest::get(op, getHostValues(), host);
    if (succeeded(rows))
      launchRows(launcher, *rows);
    return rows;
  }

  LogicalResult emitFusedMatmul(ArrayRef<linalg::GenericOp> sweeps) {
    auto fused = FusedMatmul::match(sweeps, getHostValues(), host);
    if (!fused)
      return emitOneByOne(sweeps);
    const Matmul &matmul = fused->matmul;
    size_t numAccesses = fused->bias ? 4 : 3;
    host.forEach(matmul.outerLoops, Position(numAccesses, host.i64(0)),
                 [&](const Position &position) {
                   emitGemmWithEpilogue(matmul.at(host, position), fused->bias,
                                        fused->activation);
                 });

    // If k is 0 at run time, the library is not called, so run the fill and the
    // epilogue as kernels.
    LogicalResult result = success();
    if (!matmul.gemm.k.getConstant())
      host.onlyIf(host.equal(host.i64(matmul.gemm.k), host.i64(0)), [&] {
        result = emitOneByOne({sweeps.front(), sweeps.back()});
      });
    return result;
  }

  // A device assertion would destroy the CUDA context, so a kernel records the
  // first failed check in memory and continues. Threads may race to do so, but
  // each of them writes a check that did fail.
  void reportIf(CodeBuilder &builder, Value hasFailed, Operation *op,
                StringRef message) override {
    if (&builder == &host)
      return host.recordFailureIf(host, hasFailed, op, message);
    auto [entry, isNew] = checkSites.try_emplace(op);
    if (isNew)
      entry->second = manifest.addSite(op->getLoc(), message);
    // Unlike an `arith.constant`, this becomes a kernel argument, so kernels
    // that differ only in their sites can be shared.
    Type i64 = host.getI64Type();
    Value site = LLVM::ConstantOp::create(host, i64, entry->second);
    Value word = host.loadPointer(offsetof(DTensorFrame, failedCheck));
    builder.when(hasFailed, [&] {
      Value earlier = LLVM::LoadOp::create(builder, i64, word, alignof(int64_t),
                                           /*isVolatile=*/true);
      builder.when(builder.less(earlier, builder.i64(0)), [&] {
        LLVM::StoreOp::create(builder, site, word, alignof(int64_t),
                              /*isVolatile=*/true);
      });
    });
  }

  void emitGemmWithEpilogue(const Gemm &gemm, Value bias,
                            Activation activation) {
    if (launches.isEnabled())
      launches.add(describeGemm(gemm),
                   host.less(host.i64(0),
                             host.i64(gemm.batch * gemm.m * gemm.n * gemm.k)));
    matmuls.emit(gemm, bias, activation);
  }

  void emitGemm(const Gemm &gemm) override {
    emitGemmWithEpilogue(gemm, /*bias=*/{}, Activation::None);
  }
  bool handlesEmptyReduction() const override { return false; }

  LogicalResult emitLibraryOp(Operation *op) override {
    if (launches.isEnabled())
      launches.add(describeLibraryOp(op, getHostValues(), host));
    return emitLibraryCall(
        op, {host, *this, [&](const Gemm &gemm) { emitGemm(gemm); },
             [&](compute::GroupedMatmulOp grouped, ArrayRef<View> views) {
               matmuls.emit(grouped, views);
             }});
  }

  LogicalResult emitStart(collective::StartOpInterface start,
                          function_ref<LogicalResult(Value)> enqueue) override {
    return streams.start(start, enqueue);
  }
  void emitWait(collective::WaitOp wait) override { streams.wait(wait); }

  LogicalResult verifyHostAccess(Operation *op) override {
    if (!op->walk([](memref::LoadOp) {
             return WalkResult::interrupt();
           }).wasInterrupted())
      return success();
    return op->emitError(
        "the host of a GPU program cannot read a tensor's elements; "
        "run --dtensor-sink-scalars before --dtensor-bufferize");
  }

  Launcher launcher;
  MatmulEmitter matmuls;
  Streams streams;
  DenseMap<Operation *, int64_t> checkSites;
};

struct EmitGpu : dtensor::impl::EmitGpuPassBase<EmitGpu> {
  using Base::Base;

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
    if (!function ||
        failed(GpuEmitter(function, chip, targets.getArrayRef()).run()))
      signalPassFailure();
  }
};

struct ListLaunches : dtensor::impl::ListLaunchesPassBase<ListLaunches> {
  /// Works on a copy with one public function, because the emitter replaces the
  /// module and accepts no others.
  LogicalResult listLaunchesOf(StringRef name) {
    OwningOpRef<ModuleOp> copy = getOperation().clone();
    for (auto other : llvm::make_early_inc_range(copy->getOps<func::FuncOp>()))
      if (other.isPublic() && other.getName() != name)
        other.erase();
    func::FuncOp function = findProgram(*copy).value_or(nullptr);
    if (!function)
      return failure();
    // The launches are the same for every chip.
    StringRef chip = chips[0].first;
    Attribute target = getTarget(&getContext(), chip);
    GpuEmitter emitter(function, chip, target);
    emitter.listLaunches();
    return emitter.run();
  }

  void runOnOperation() override {
    for (auto function : getOperation().getOps<func::FuncOp>())
      if (function.isPublic() && !function.isExternal() &&
          failed(listLaunchesOf(function.getName())))
        return signalPassFailure();
    markAllAnalysesPreserved();
  }
};

} // namespace

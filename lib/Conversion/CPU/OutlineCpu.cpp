//===- OutlineCpu.cpp - Kernels and calls for this CPU --------------------===//

#include "CPU/Dispatches.h"
#include "CPU/GroupedMatmul.h"
#include "CPU/HostCpu.h"
#include "Codegen/RowKernels.h"
#include "dtensor/Conversion/Passes.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_OUTLINECPUPASS
#include "dtensor/Conversion/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

namespace {

class CpuOutliner final : public Outliner {
public:
  CpuOutliner(func::FuncOp function, int64_t vectorBits)
      : Outliner(function, "cpu", llvm::sys::getHostCPUName()),
        vectorBits(vectorBits), caller(module, host),
        dispatches(addCpuDispatchPatterns(*this, caller, vectorBits)) {
    using namespace compute;
    addPattern<TopKOp, ScanOp, ScatterOp>(
        [this](Operation *op) { callRowByRow(op); });
    addPattern<AttentionOp, AttentionBackwardOp>(
        [this](Operation *op) { keep(op); });
    addPattern<GroupedMatmulOp>([this](GroupedMatmulOp op) {
      return multiplyEachGroup(host, *this, op);
    });
    addPattern<ConvolutionOp>([](ConvolutionOp op) -> LogicalResult {
      return op.emitOpError("runs on the CPU only as a matmul; run "
                            "--dtensor-lower-convolutions on it first, with "
                            "tensors and no storage maps");
    });
    // With no streams, a collective is complete when its call returns.
    addPattern<collective::WaitOp>([](Operation *) {});
  }

private:
  void callRowByRow(Operation *op) {
    SmallVector<Loop> rows = getRowLoops(op, values);
    if (countIterations(rows) == 0)
      return;
    // This code is scalar, so an element costs as much as a vector does
    // elsewhere.
    Size work =
        values.getView(op->getOperand(0)).getNumElements() * (vectorBits / 32);
    caller.call(rows, op->getNumOperands(), work, {},
                [&](CodeBuilder &builder, ArrayRef<Loop> loops,
                    const Position &origin) {
                  emitLoops(builder, loops, origin, {},
                            [&](const Position &position, ValueRange) {
                              emitRow(builder, *this, op, position);
                              return Values();
                            });
                });
  }

  void reportIf(CodeBuilder &builder, Value hasFailed, Operation *op,
                StringRef message) override {
    host.recordFailureIf(builder, hasFailed, op, message);
  }

  LogicalResult verifyHostAccess(Operation *) override { return success(); }

  int64_t vectorBits;
  KernelCaller caller;
  std::unique_ptr<DispatchOutliner> dispatches;
};

struct OutlineCpu : dtensor::impl::OutlineCpuPassBase<OutlineCpu> {
  using Base::Base;

  void runOnOperation() override {
    int64_t bits = vectorBits == 0 ? getHostVectorBits() : vectorBits;
    if (!llvm::is_contained({128, 256, 512}, bits)) {
      emitError(getOperation().getLoc(),
                "vector-bits must be 128, 256 or 512, not ")
          << bits;
      return signalPassFailure();
    }
    func::FuncOp function = findProgram(getOperation()).value_or(nullptr);
    if (!function || failed(CpuOutliner(function, bits).run()))
      signalPassFailure();
  }
};

} // namespace

//===- EmitCpu.cpp - A program for this CPU -------------------------------===//

#include "CPU/HostCpu.h"
#include "CPU/VectorKernel.h"
#include "Program/LibraryCalls.h"
#include "Program/ProgramEmitter.h"
#include "dtensor/Conversion/Passes.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_EMITCPUPASS
#include "dtensor/Conversion/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

namespace {

class CpuEmitter final : public ProgramEmitter {
public:
  CpuEmitter(func::FuncOp function, int64_t vectorBits)
      : ProgramEmitter(function, "cpu", llvm::sys::getHostCPUName()),
        vectorBits(vectorBits) {}

private:
  void call(function_ref<void(CodeBuilder &)> build) {
    KernelCall kernel =
        kernels.getOrCreate(module.getBody(), host.getLoc(), build);
    kernel.function.setLinkage(LLVM::Linkage::Internal);
    kernel.function.setNoInline(true);
    LLVM::CallOp::create(host, kernel.function, kernel.arguments);
  }

  void emitNest(const LoopNest &nest) override {
    call([&](CodeBuilder &builder) {
      emitVectorKernel(builder, *this, nest, vectorBits);
    });
  }

  void emitPoints(ArrayRef<Loop> loops, size_t numAccesses,
                  PointBody body) override {
    call([&](CodeBuilder &builder) {
      sweep(builder, loops, Position(numAccesses, builder.i64(0)), {},
            [&](const Position &position, ValueRange) {
              body(builder, position);
              return Values();
            });
    });
  }

  void reportIf(CodeBuilder &builder, Value hasFailed, Operation *op,
                StringRef message) override {
    host.recordFailureIf(builder, hasFailed, op, message);
  }

  void emitGemm(const Gemm &gemm) override {
    if (!gemmArgument)
      gemmArgument = host.allocate(sizeof(DTensorGemm));
    auto set = [&](size_t field, const Size &size) {
      host.storeAt(gemmArgument, field, host.i64(size));
    };
    auto setMatrices = [&](size_t field, const Matrices &matrices) {
      host.storeAt(gemmArgument, field + offsetof(DTensorMatrices, data),
                   matrices.pointer);
      set(field + offsetof(DTensorMatrices, batchStride), matrices.batchStride);
      set(field + offsetof(DTensorMatrices, rowStride), matrices.rowStride);
      set(field + offsetof(DTensorMatrices, columnStride),
          matrices.columnStride);
    };
    set(offsetof(DTensorGemm, elementType),
        getAbiType(gemm.inputType).value_or(DTENSOR_F32));
    set(offsetof(DTensorGemm, accumulate), gemm.accumulate ? 1 : 0);
    set(offsetof(DTensorGemm, batch), gemm.batch);
    set(offsetof(DTensorGemm, m), gemm.m);
    set(offsetof(DTensorGemm, n), gemm.n);
    set(offsetof(DTensorGemm, k), gemm.k);
    setMatrices(offsetof(DTensorGemm, a), gemm.a);
    setMatrices(offsetof(DTensorGemm, b), gemm.b);
    setMatrices(offsetof(DTensorGemm, c), gemm.c);
    host.call("dtensorGemm", {host.loadPointer(offsetof(DTensorFrame, runtime)),
                              gemmArgument});
  }
  bool handlesEmptyReduction() const override { return true; }

  LogicalResult emitLibraryOp(Operation *op) override {
    return emitLibraryCall(
        op, {host, *this, [&](const Gemm &gemm) { emitGemm(gemm); }});
  }

  // With no stream, a collective is complete when its call returns.
  LogicalResult emitStart(collective::StartOpInterface,
                          function_ref<LogicalResult(Value)> enqueue) override {
    return enqueue(host.null());
  }
  void emitWait(collective::WaitOp) override {}

  LogicalResult verifyHostAccess(Operation *) override { return success(); }

  int64_t vectorBits;
  Value gemmArgument;
};

struct EmitCpu : dtensor::impl::EmitCpuPassBase<EmitCpu> {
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
    if (!function || failed(CpuEmitter(function, bits).run()))
      signalPassFailure();
  }
};

} // namespace

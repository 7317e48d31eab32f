//===- Dispatches.cpp - The CPU's kernels for dispatches ------------------===//

#include "CPU/Dispatches.h"

#include "CPU/SweepKernel.h"
#include "CPU/VectorKernel.h"

using namespace mlir;
using namespace mlir::dtensor;

namespace {

class CpuDispatches final : public DispatchOutliner {
public:
  CpuDispatches(Outliner &outliner, KernelCaller &caller, int64_t vectorBits)
      : DispatchOutliner(outliner, /*hasEpilogues=*/false), caller(caller),
        vectorBits(vectorBits) {}

private:
  void emitNest(const LoopNest &nest) override {
    callVectorKernel(caller, outliner, nest, vectorBits);
  }

  LogicalResult emitRows(const RowNest &rows) override {
    if (rows.tile)
      return host.emitError("only a GPU can sum tiles of rows");
    callSweepKernel(caller, outliner, rows, vectorBits);
    return success();
  }

  program::MatmulOp emitGemm(const Gemm &gemm, Value, Activation) override {
    return host.matmul(gemm);
  }

  LogicalResult emitPlanned(kernel::DispatchOp op) override {
    return op.emitOpError("has a strategy that only a GPU has");
  }

  KernelCaller &caller;
  int64_t vectorBits;
};

} // namespace

std::unique_ptr<DispatchOutliner>
dtensor::addCpuDispatchPatterns(Outliner &outliner, KernelCaller &caller,
                                int64_t vectorBits) {
  return std::make_unique<CpuDispatches>(outliner, caller, vectorBits);
}

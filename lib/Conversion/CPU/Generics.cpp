//===- Generics.cpp - The CPU patterns for generics -----------------------===//

#include "CPU/Generics.h"

#include "CPU/SweepKernel.h"
#include "CPU/VectorKernel.h"
#include "dtensor/Dialect/Utils/Generics.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace mlir::dtensor;

namespace {

class CpuGenerics final : public GenericOutliner {
public:
  CpuGenerics(Outliner &outliner, KernelCaller &caller, int64_t vectorBits)
      : GenericOutliner(outliner), caller(caller), vectorBits(vectorBits) {
    outliner.addPattern<kernel::RowsOp>(
        std::bind_front(&CpuGenerics::emitRows, this));
    outliner.addPattern<kernel::ProductsOp>(
        std::bind_front(&CpuGenerics::emitMatmuls, this));
  }

private:
  void emitNest(const LoopNest &nest) override {
    callVectorKernel(caller, outliner, nest, vectorBits);
  }

  LogicalResult emitRows(kernel::RowsOp op) {
    auto sweeps = llvm::to_vector(op.getBody()->getOps<linalg::GenericOp>());
    if (llvm::any_of(sweeps, isMatmul))
      return emitOneByOne(sweeps);
    FailureOr<RowNest> rows = RowNest::get(op, values, host);
    if (failed(rows))
      return failure();
    if (!suitsSweepKernel(*rows))
      return emitOneByOne(sweeps);
    callSweepKernel(caller, outliner, *rows, vectorBits);
    return success();
  }

  LogicalResult emitMatmuls(kernel::ProductsOp op) {
    SmallVector<program::MatmulOp> members;
    llvm::SaveAndRestore collecting(group, &members);
    if (failed(emitOneByOne(
            llvm::to_vector(op.getBody()->getOps<linalg::GenericOp>()))))
      return failure();
    host.setLoc(op.getLoc());
    host.group(members);
    return success();
  }

  void emitMatmul(const Matmul &matmul) override {
    if (group && matmul.outerLoops.empty())
      group->push_back(host.matmul(matmul.gemm));
    else
      GenericOutliner::emitMatmul(matmul);
  }

  void emitGemm(const Gemm &gemm) override { host.matmul(gemm); }

  KernelCaller &caller;
  int64_t vectorBits;
  /// Inside a `kernel.products`, collects the matmuls for its single call.
  SmallVector<program::MatmulOp> *group = nullptr;
};

} // namespace

std::unique_ptr<GenericOutliner>
dtensor::addCpuGenericPatterns(Outliner &outliner, KernelCaller &caller,
                               int64_t vectorBits) {
  return std::make_unique<CpuGenerics>(outliner, caller, vectorBits);
}

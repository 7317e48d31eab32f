//===- Generics.cpp - The GPU patterns for generics -----------------------===//

#include "GPU/Generics.h"

#include "GPU/Kernels.h"
#include "Outline/FusedMatmul.h"
#include "Outline/LaunchWork.h"
#include "dtensor/Dialect/Utils/Generics.h"

using namespace mlir;
using namespace mlir::dtensor;

namespace {

class GpuGenerics final : public GenericOutliner {
public:
  GpuGenerics(Outliner &outliner, Launcher &launcher)
      : GenericOutliner(outliner), launcher(launcher) {
    outliner.addPattern<kernel::RowsOp>(
        std::bind_front(&GpuGenerics::emitRows, this));
  }

private:
  void emitNest(const LoopNest &nest) override {
    launcher.work = describeNest(nest, values);
    launchNest(launcher, nest);
  }

  void emitGemm(const Gemm &gemm) override { launcher.matmul(gemm); }

  LogicalResult emitRows(kernel::RowsOp op) {
    auto sweeps = llvm::to_vector(op.getBody()->getOps<linalg::GenericOp>());
    if (llvm::any_of(sweeps, isMatmul))
      return emitFusedMatmul(sweeps);
    FailureOr<RowNest> rows = RowNest::get(op, values, host);
    if (succeeded(rows))
      launchRows(launcher, *rows);
    return rows;
  }

  LogicalResult emitFusedMatmul(ArrayRef<linalg::GenericOp> sweeps) {
    auto fused = FusedMatmul::match(sweeps, values, host);
    if (!fused)
      return emitOneByOne(sweeps);
    const Matmul &matmul = fused->matmul;
    size_t numAccesses = fused->bias ? 4 : 3;
    host.forEach(matmul.outerLoops, Position(numAccesses, host.i64(0)),
                 [&](const Position &position) {
                   launcher.matmul(matmul.at(host, position), fused->bias,
                                   fused->activation);
                 });
    return success();
  }

  Launcher &launcher;
};

} // namespace

std::unique_ptr<GenericOutliner>
dtensor::addGpuGenericPatterns(Outliner &outliner, Launcher &launcher) {
  return std::make_unique<GpuGenerics>(outliner, launcher);
}

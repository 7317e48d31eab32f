//===- SortScatters.cpp - Scatters whose rows threads can share -----------===//

#include "PassDetail.h"
#include "dtensor/Dialect/Utils/LocalSizes.h"
#include "mlir/IR/TypeUtilities.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_SORTSCATTERSPASS
#include "dtensor/Dialect/Kernel/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

/// Scatters with at most this many updates in a row are not sorted: one thread
/// applies them in less time than a sort takes.
static constexpr int64_t fewUpdates = 32;

static void sortScatter(compute::ScatterOp op) {
  Value indices = op.getInputs().front();
  OpBuilder builder(op);
  Location loc = op.getLoc();
  Value targets = allocateLike(builder, loc, indices);
  Value order = allocateLike(builder, loc, indices);
  compute::TopKOp::create(builder, loc, TypeRange(), ValueRange{indices},
                          ValueRange{targets, order}, op.getDim(),
                          /*smallest=*/true);
  kernel::SortedScatterOp::create(builder, loc, op.getInputs()[1], targets,
                                  order, op.getOutputs()[0], op.getDim(),
                                  op.getAccumulate());
  op.erase();
}

namespace {
struct SortScatters : dtensor::impl::SortScattersPassBase<SortScatters> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    auto scatters = llvm::filter_to_vector(
        function.getOps<compute::ScatterOp>(), [](compute::ScatterOp op) {
          auto type = cast<ShapedType>(op.getInputs().front().getType());
          int64_t count = type.getDimSize(op.getDim());
          // Only a run of sorted updates can be added before it is rounded.
          bool rounds = getElementTypeOrSelf(op.getInputs()[1]) !=
                        getElementTypeOrSelf(op.getOutputs()[0]);
          return op.hasPureBufferSemantics() && !op.getUnique() &&
                 (ShapedType::isDynamic(count) || count > fewUpdates || rounds);
        });
    if (scatters.empty())
      return;
    llvm::for_each(scatters, sortScatter);
    if (failed(resolveSizes(function)))
      signalPassFailure();
  }
};
} // namespace

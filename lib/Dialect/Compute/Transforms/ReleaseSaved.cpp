//===- ReleaseSaved.cpp - Saved values, handed back as a backward goes ----===//

#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Dialect/Compute/Transforms/Buffers.h"
#include "dtensor/Dialect/Compute/Transforms/Generics.h"
#include "dtensor/Dialect/Compute/Transforms/Passes.h"
#include "dtensor/Dialect/DTensor/IR/DTensor.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_RELEASESAVEDPASS
#include "dtensor/Dialect/Compute/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

/// Whether `op` may be issued together with what follows it, as a fill is with
/// its reduction, and collectives are that start side by side.
static bool joinsNext(Operation *op) {
  if (auto generic = dyn_cast<linalg::GenericOp>(op))
    return getFillValue(generic) != nullptr;
  return isa<memref::AllocOp, collective::StartOpInterface>(op) ||
         isMemoryEffectFree(op);
}

namespace {
struct ReleaseSaved : dtensor::impl::ReleaseSavedPassBase<ReleaseSaved> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (failed(verifyStraightLine(function)))
      return signalPassFailure();
    DenseMap<Value, Lifetime> lifetimes = findLifetimes(function);
    DenseMap<Operation *, SmallVector<Value>> lastReadBy;
    for (BlockArgument argument : function.getArguments())
      if (function.getArgAttr(argument.getArgNumber(), attr_names::saved))
        if (Operation *last = lifetimes.lookup(argument).last;
            last && !isa<memref::DeallocOp>(last))
          lastReadBy[last].push_back(argument);
    DenseSet<Operation *> results;
    for (Value result : function.front().getTerminator()->getOperands())
      results.insert(getWholeAllocation(result));

    OpBuilder builder(&getContext());
    // Those that nothing reads from the builder's position on, and those that
    // will be so at its next.
    SmallVector<Value> unread, finishing;
    for (Operation &op : function.front()) {
      llvm::append_range(finishing, lastReadBy.lookup(&op));
      if (!joinsNext(&op)) {
        builder.setInsertionPointAfter(&op);
        llvm::append_range(unread, std::exchange(finishing, {}));
      } else if (results.contains(&op)) {
        for (Value saved : std::exchange(unread, {}))
          memref::DeallocOp::create(builder, op.getLoc(), saved);
      }
    }
  }
};
} // namespace

//===- ReleaseSaved.cpp - Releasing a backward's saved values -------------===//

#include "dtensor/Analysis/Buffers.h"
#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Dialect/Compute/Transforms/Passes.h"
#include "dtensor/Dialect/DTensor/IR/DTensor.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_RELEASESAVEDPASS
#include "dtensor/Dialect/Compute/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

/// Whether `op` may be issued together with the next op, so that no release
/// should come between them. Adjacent collectives are issued as one group.
static bool joinsNext(Operation *op) {
  return isa<memref::AllocOp, collective::StartOpInterface>(op) ||
         isMemoryEffectFree(op);
}

namespace {
/// Saved values that can be released once the op `after` has run.
struct Release {
  Operation *after;
  Location loc;
  SmallVector<Value> saved;
};
} // namespace

/// Inserts the deallocs of `releases`, merged into at most `maxStages` groups.
static void release(ArrayRef<Release> releases, size_t maxStages) {
  size_t count = releases.size();
  size_t stages = maxStages > 0 ? std::min(maxStages, count) : count;
  for (size_t stage : llvm::seq(stages)) {
    size_t begin = stage * count / stages, end = (stage + 1) * count / stages;
    OpBuilder builder(releases[end - 1].after->getNextNode());
    for (const Release &each : releases.slice(begin, end - begin))
      for (Value saved : each.saved)
        memref::DeallocOp::create(builder, each.loc, saved);
  }
}

namespace {
struct ReleaseSaved : dtensor::impl::ReleaseSavedPassBase<ReleaseSaved> {
  using Base::Base;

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

    SmallVector<Release> releases;
    Operation *position = nullptr;
    // `unread` has the saved values that nothing reads after `position`.
    // `finishing` has those whose last reader is issued together with a later
    // op.
    SmallVector<Value> unread, finishing;
    for (Operation &op : function.front()) {
      llvm::append_range(finishing, lastReadBy.lookup(&op));
      if (!joinsNext(&op)) {
        position = &op;
        llvm::append_range(unread, std::exchange(finishing, {}));
      } else if (results.contains(&op) && !unread.empty()) {
        releases.push_back({position, op.getLoc(), std::exchange(unread, {})});
      }
    }
    release(releases, maxStages);
  }
};
} // namespace

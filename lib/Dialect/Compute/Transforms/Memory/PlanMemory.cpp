//===- PlanMemory.cpp - One workspace for all temporary buffers -----------===//

#include "Memory/Arena.h"
#include "Memory/EarlyRegion.h"
#include "Memory/RegisteredRegion.h"
#include "Overwriting.h"
#include "dtensor/Analysis/BufferBounds.h"
#include "dtensor/Analysis/Buffers.h"
#include "dtensor/Analysis/Shapes.h"
#include "dtensor/Dialect/Compute/Transforms/Passes.h"
#include "dtensor/Dialect/Flow/IR/Flow.h"
#include "dtensor/Runtime/ProgramABI.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_PLANMEMORYPASS
#include "dtensor/Dialect/Compute/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

static bool isUsedFirst(const Temporary &a, const Temporary &b) {
  return a.lifetime.first != b.lifetime.first
             ? a.lifetime.first->isBeforeInBlock(b.lifetime.first)
             : a.alloc->isBeforeInBlock(b.alloc);
}

/// The allocations of `block` that are not results, in the order of their first
/// use.
static SmallVector<Temporary> findTemporaries(func::FuncOp function,
                                              Block &block) {
  DenseSet<Operation *> results;
  for (Value result : function.front().getTerminator()->getOperands())
    results.insert(getWholeAllocation(result));

  DenseMap<Value, Lifetime> lifetimes = findLifetimes(function);
  SmallVector<Temporary> temporaries;
  for (auto alloc : block.getOps<memref::AllocOp>()) {
    Lifetime lifetime = lifetimes.lookup(alloc);
    if (!results.contains(alloc))
      temporaries.push_back(
          {alloc, lifetime.first ? lifetime : Lifetime{alloc, alloc}});
  }
  llvm::sort(temporaries, isUsedFirst);
  return temporaries;
}

/// Lets an elementwise op write over an input that nothing reads afterwards.
/// That saves memory, and the bytes that it writes are already in the cache.
static void overwriteInputs(SmallVector<Temporary> &temporaries) {
  DenseMap<Value, Temporary *> holders;
  for (Temporary &next : temporaries) {
    Operation *op = next.lifetime.first;
    Temporary *holder = &next;
    for (Value input : op->getOperands()) {
      Temporary *old = holders.lookup(getWholeSource(input));
      if (old && old->lifetime.last == op && old->bytes == next.bytes &&
          updatesEachElement(op, old->alloc, next.alloc)) {
        holders.erase(old->alloc);
        old->aliases.push_back(
            std::exchange(old->alloc, std::exchange(next.alloc, nullptr)));
        old->lifetime.last = next.lifetime.last;
        holder = old;
        break;
      }
    }
    holders[holder->alloc] = holder;
  }
  llvm::erase_if(temporaries, [](Temporary &each) { return !each.alloc; });
}

namespace {
struct PlanMemory : dtensor::impl::PlanMemoryPassBase<PlanMemory> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(verifyStraightLine(getOperation())))
      return signalPassFailure();
    for (Block *block : flow::getHostBlocks(getOperation()))
      if (failed(plan(getOperation(), *block)))
        return signalPassFailure();
  }

  /// The buffers of a loop's or a branch's block become one allocation, which
  /// is a temporary of the block around it.
  LogicalResult plan(func::FuncOp function, Block &block) {
    SmallVector<Temporary> temporaries = findTemporaries(function, block);
    if (temporaries.empty())
      return success();
    Shapes shapes(function);
    BufferBounds bounds(function, shapes);
    for (Temporary &temporary : temporaries) {
      FailureOr<AffineExpr> bytes = bounds.getMaxBytes(temporary.alloc);
      if (failed(bytes))
        return failure();
      int64_t step = isForGpu && !isa<AffineConstantExpr>(*bytes)
                         ? 64 << 10
                         : DTENSOR_WORKSPACE_ALIGNMENT;
      temporary.bytes = bytes->ceilDiv(step) * step;
    }
    bool isNested = &block != &function.front();
    Arena registered(shapes), workspace(shapes);
    if (minRegisteredBytes > 0 && !isNested) {
      SmallVector<Temporary> taken = takeRegisteredBuffers(
          function, temporaries, shapes, bounds, minRegisteredBytes);
      llvm::sort(taken, isUsedFirst);
      for (const Temporary &each : taken)
        registered.add(each);
    }
    overwriteInputs(temporaries);
    for (const Temporary &each : temporaries)
      workspace.add(each);
    // All of a process's CPU programs share one workspace, which stays.
    std::optional<EarlyRegion> early;
    if (isForGpu && !isNested)
      early = splitOffEarlyRegion(function, temporaries, workspace, shapes);

    OpBuilder builder(function.getBody());
    Location loc = function.getLoc();
    Operation *last = workspace.build(builder, loc);
    if (isNested)
      last->moveBefore(block.getParentOp());
    if (early) {
      builder.setInsertionPointAfter(last);
      last = early->arena.build(builder, loc);
      builder.setInsertionPoint(early->stage);
      memref::DeallocOp::create(builder, early->stage.getLoc(),
                                last->getResult(0));
    }
    if (!registered.empty()) {
      builder.setInsertionPointAfter(last);
      registered.build(builder, loc)
          ->setAttr(registeredAttrName, builder.getUnitAttr());
    }
    return success();
  }
};
} // namespace

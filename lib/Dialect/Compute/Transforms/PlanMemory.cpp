//===- PlanMemory.cpp - One workspace for all temporary buffers -----------===//
//
// With symbolic sizes, the buffers are arranged once, for large values of the
// sizes. That fixes which buffer lies above which, and a prologue computes the
// offsets for the actual sizes by stacking the buffers in that order.
//
//===----------------------------------------------------------------------===//

#include "Overwriting.h"
#include "dtensor/Analysis/BufferBounds.h"
#include "dtensor/Analysis/Buffers.h"
#include "dtensor/Analysis/Shapes.h"
#include "dtensor/Dialect/Compute/Transforms/Passes.h"
#include "dtensor/Runtime/ProgramABI.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"

#include <map>

namespace mlir::dtensor {
#define GEN_PASS_DEF_PLANMEMORYPASS
#include "dtensor/Dialect/Compute/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

namespace {
struct Temporary {
  memref::AllocOp alloc;
  Lifetime lifetime;
  AffineExpr bytes = {};
  /// Earlier allocations that share this memory, because an elementwise op
  /// wrote its result over each of them.
  SmallVector<memref::AllocOp, 1> overwritten = {};
  /// The buffer's byte range at the large sizes used to arrange the buffers.
  Interval planned = {};
  /// The buffers directly below this one that are live at the same time. This
  /// buffer starts after they end, and so also after the buffers below them.
  SmallVector<const Temporary *, 2> below = {};
  bool isBelowAnother = false;
  /// The buffer's byte range at the actual sizes.
  OpFoldResult begin = {}, end = {};
};
} // namespace

/// The allocations that are not results, in the order of their first use.
static SmallVector<Temporary> findTemporaries(func::FuncOp function) {
  DenseSet<Operation *> results;
  for (Value result : function.front().getTerminator()->getOperands())
    results.insert(getWholeAllocation(result));

  DenseMap<Value, Lifetime> lifetimes = findLifetimes(function);
  SmallVector<Temporary> temporaries;
  for (auto alloc : function.getOps<memref::AllocOp>()) {
    Lifetime lifetime = lifetimes.lookup(alloc);
    if (!results.contains(alloc))
      temporaries.push_back(
          {alloc, lifetime.first ? lifetime : Lifetime{alloc, alloc}});
  }
  llvm::sort(temporaries, [](const Temporary &a, const Temporary &b) {
    return a.lifetime.first != b.lifetime.first
               ? a.lifetime.first->isBeforeInBlock(b.lifetime.first)
               : a.alloc->isBeforeInBlock(b.alloc);
  });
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
        old->overwritten.push_back(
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

/// Puts each buffer in the lowest gap that fits, which keeps reusing the bytes
/// that are still in cache.
static void arrange(MutableArrayRef<Temporary> temporaries, Sizes &sizes) {
  constexpr int64_t tooLarge = int64_t{1} << 47;
  std::map<int64_t, Temporary *> live;
  for (Temporary &next : temporaries) {
    if (next.bytes == 0)
      continue;
    int64_t bytes = std::clamp<int64_t>(
        sizes.evaluate(next.bytes, Sizes::Sample::Large), 1, tooLarge);
    std::erase_if(live, [&](auto entry) {
      return entry.second->lifetime.last->isBeforeInBlock(next.lifetime.first);
    });
    Temporary *under = nullptr;
    int64_t offset = 0;
    for (auto [start, other] : live) {
      if (offset + bytes <= start) {
        other->below.push_back(&next);
        next.isBelowAnother = true;
        break;
      }
      under = other;
      offset = other->planned.end;
    }
    if (under) {
      next.below.push_back(under);
      under->isBelowAnother = true;
    }
    next.planned = {offset, offset + bytes};
    live[offset] = &next;
  }
}

namespace {
/// Builds the arithmetic for offsets, and reuses equal expressions, which a
/// model's layers repeat.
class OffsetBuilder {
public:
  OffsetBuilder(OpBuilder &builder, Location loc)
      : builder(builder), loc(loc) {}

  OpFoldResult add(OpFoldResult lhs, OpFoldResult rhs) {
    return combine<arith::AddIOp>(sums, lhs, rhs, std::plus<>());
  }
  OpFoldResult max(OpFoldResult lhs, OpFoldResult rhs) {
    if (lhs == rhs)
      return lhs;
    return combine<arith::MaxSIOp>(
        maxima, lhs, rhs, [](int64_t a, int64_t b) { return std::max(a, b); });
  }

private:
  using Results = DenseMap<std::pair<void *, void *>, Value>;

  /// No offset is negative, so 0 changes neither a sum nor a maximum.
  template <typename OpT>
  OpFoldResult combine(Results &results, OpFoldResult lhs, OpFoldResult rhs,
                       function_ref<int64_t(int64_t, int64_t)> fold) {
    if (isZeroInteger(lhs) || isZeroInteger(rhs))
      return isZeroInteger(lhs) ? rhs : lhs;
    if (auto both = getConstantIntValues({lhs, rhs}))
      return builder.getIndexAttr(fold(both->front(), both->back()));
    Value &result = results[{lhs.getOpaqueValue(), rhs.getOpaqueValue()}];
    if (!result) {
      Value left = getValueOrCreateConstantIndexOp(builder, loc, lhs);
      result = OpT::create(builder, loc, left,
                           getValueOrCreateConstantIndexOp(builder, loc, rhs));
    }
    return result;
  }

  OpBuilder &builder;
  Location loc;
  Results sums, maxima;
};
} // namespace

/// Starts each buffer where those below it end. Returns the workspace's size.
static OpFoldResult stack(MutableArrayRef<Temporary> temporaries,
                          OpBuilder &builder, Location loc, Sizes &sizes) {
  auto upwards = llvm::to_vector(llvm::make_pointer_range(temporaries));
  llvm::sort(upwards, [](const Temporary *a, const Temporary *b) {
    return std::pair(a->planned.begin, a) < std::pair(b->planned.begin, b);
  });
  SizeBuilder sizeBuilder(builder, loc, sizes);
  OffsetBuilder offsets(builder, loc);
  OpFoldResult total = builder.getIndexAttr(0);
  for (Temporary *next : upwards) {
    next->begin = builder.getIndexAttr(0);
    for (const Temporary *other : next->below)
      next->begin = offsets.max(next->begin, other->end);
    auto constant = dyn_cast<AffineConstantExpr>(next->bytes);
    next->end = offsets.add(
        next->begin,
        constant ? OpFoldResult(builder.getIndexAttr(constant.getValue()))
                 : sizeBuilder.build(next->bytes));
    if (!next->isBelowAnother)
      total = offsets.max(total, next->end);
  }
  return total;
}

namespace {
struct PlanMemory : dtensor::impl::PlanMemoryPassBase<PlanMemory> {
  using Base::Base;

  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (failed(verifyStraightLine(function)))
      return signalPassFailure();
    SmallVector<Temporary> temporaries = findTemporaries(function);
    if (temporaries.empty())
      return;
    Shapes shapes(function);
    BufferBounds bounds(function, shapes);
    for (Temporary &temporary : temporaries) {
      FailureOr<AffineExpr> bytes = bounds.getMaxBytes(temporary.alloc);
      if (failed(bytes))
        return signalPassFailure();
      int64_t step = isForGpu && !isa<AffineConstantExpr>(*bytes)
                         ? 64 << 10
                         : DTENSOR_WORKSPACE_ALIGNMENT;
      temporary.bytes = bytes->ceilDiv(step) * step;
    }
    overwriteInputs(temporaries);
    arrange(temporaries, shapes);

    OpBuilder builder(function.getBody());
    Value workspace = memref::AllocOp::create(
        builder, function.getLoc(),
        ArrayRef(stack(temporaries, builder, function.getLoc(), shapes)),
        builder.getI8Type());
    for (Temporary &temporary : temporaries) {
      temporary.overwritten.push_back(temporary.alloc);
      for (memref::AllocOp alloc : temporary.overwritten) {
        builder.setInsertionPoint(alloc);
        Value offset = getValueOrCreateConstantIndexOp(builder, alloc.getLoc(),
                                                       temporary.begin);
        alloc->replaceAllUsesWith(
            memref::ViewOp::create(builder, alloc.getLoc(), alloc.getType(),
                                   workspace, offset, alloc.getDynamicSizes()));
        alloc.erase();
      }
    }
  }
};
} // namespace

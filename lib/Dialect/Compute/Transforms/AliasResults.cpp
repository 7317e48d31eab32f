//===- AliasResults.cpp - Results that reuse an argument's buffer ---------===//

#include "Overwriting.h"
#include "dtensor/Analysis/Buffers.h"
#include "dtensor/Dialect/Collective/IR/Collective.h"
#include "dtensor/Dialect/Compute/Transforms/Passes.h"
#include "dtensor/Dialect/DTensor/IR/DTensor.h"
#include "dtensor/Dialect/DTensor/IR/GrowthAttrs.h"
#include "dtensor/Dialect/Kernel/IR/Kernel.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_ALIASRESULTSPASS
#include "dtensor/Dialect/Compute/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

/// Whether `use` may write its buffer, directly or through a view that it
/// makes.
static bool writesThrough(OpOperand &use) {
  Operation *user = use.getOwner();
  if (auto view = dyn_cast<ViewLikeOpInterface>(user))
    return llvm::any_of(view.getViewDest().getUses(), writesThrough);
  if (auto styled = dyn_cast<DestinationStyleOpInterface>(user))
    return styled.isDpsInit(&use);
  if (auto start = dyn_cast<collective::StartOpInterface>(user))
    return start.getOutput() == use.get();
  return !isa<memref::LoadOp, collective::WaitOp>(user) &&
         !isMemoryEffectFree(user);
}

/// Returns the op that copies `old` into `view`, provided that `view` is the
/// first rows of `next` and nothing else writes it. Otherwise returns null.
static Operation *findCopyToFirstRows(Value old, memref::SubViewOp view,
                                      memref::AllocOp next) {
  if (view.getDroppedDims().any() || !view.hasUnitStride() ||
      !llvm::all_of(view.getMixedOffsets(), isZeroInteger) ||
      !llvm::equal(llvm::drop_begin(view.getMixedSizes()),
                   llvm::drop_begin(next.getMixedSizes()),
                   isEqualConstantIntOrValue))
    return nullptr;
  auto writes = llvm::make_filter_range(view->getUses(), writesThrough);
  Operation *copy =
      llvm::hasSingleElement(writes) ? writes.begin()->getOwner() : nullptr;
  return copy && copy->getBlock() == next->getBlock() && kernel::isCopy(copy) &&
                 copy->getOperand(0) == old
             ? copy
             : nullptr;
}

/// Returns the op that copies `old` into the first rows of `next`, provided
/// that all other ops write only later rows, as when a KV cache grows. Then
/// `old` stays intact even if the two share a buffer.
static Operation *findExtension(Value old, memref::AllocOp next) {
  if (next.getType().getRank() == 0)
    return nullptr;
  Operation *copy = nullptr;
  SmallVector<memref::SubViewOp> others;
  for (OpOperand &use :
       llvm::make_filter_range(next->getUses(), writesThrough)) {
    auto view = dyn_cast<memref::SubViewOp>(use.getOwner());
    if (!view || !view.hasUnitStride())
      return nullptr;
    Operation *found = findCopyToFirstRows(old, view, next);
    if (found && !copy)
      copy = found;
    else
      others.push_back(view);
  }
  if (!copy)
    return nullptr;
  auto firstRows = copy->getOperand(1).getDefiningOp<memref::SubViewOp>();
  bool areAfter = llvm::all_of(others, [&](memref::SubViewOp view) {
    return isEqualConstantIntOrValue(view.getMixedOffsets().front(),
                                     firstRows.getMixedSizes().front());
  });
  return areAfter ? copy : nullptr;
}

namespace {
struct AliasResults : dtensor::impl::AliasResultsPassBase<AliasResults> {
  /// Whether `next` can share the buffer of `old`. If the op that writes `next`
  /// is only a copy of `old`, it is marked so that it can be skipped.
  bool tryAlias(Value old, Value next,
                const DenseMap<Value, Lifetime> &lifetimes) {
    Operation *lastRead = lifetimes.lookup(old).last;
    Operation *firstWrite = lifetimes.lookup(next).first;
    if (lastRead != firstWrite)
      return !lastRead || lastRead->isBeforeInBlock(firstWrite);
    if (!updatesEachElement(firstWrite, old, next))
      return false;
    if (kernel::isCopy(firstWrite))
      firstWrite->setAttr(inPlaceAttrName, UnitAttr::get(&getContext()));
    return true;
  }

  /// Whether `next`, which is `old` with more rows, can start at the address of
  /// `old`. If so, the copy is marked so that it can be skipped.
  bool tryExtend(Value old, memref::AllocOp next) {
    Operation *copy = findExtension(old, next);
    if (copy)
      copy->setAttr(inPlaceAttrName, UnitAttr::get(&getContext()));
    return copy != nullptr;
  }

  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (failed(verifyStraightLine(function)))
      return signalPassFailure();
    DenseMap<Value, Lifetime> lifetimes = findLifetimes(function);
    DenseSet<unsigned> taken;
    SmallVector<DictionaryAttr> all;
    for (auto [index, result] :
         llvm::enumerate(function.front().getTerminator()->getOperands())) {
      NamedAttrList attrs(function.getResultAttrDict(index));
      attrs.erase(inPlaceAttrName);
      std::optional<unsigned> written = getIndex(attrs.get(attr_names::writes));
      std::optional<unsigned> tied =
          written ? written : getIndex(attrs.get(attr_names::extends));
      memref::AllocOp next = getWholeAllocation(result);
      if (tied && next && taken.insert(*tied).second &&
          (written ? tryAlias(function.getArgument(*tied), next, lifetimes)
                   : tryExtend(function.getArgument(*tied), next)))
        attrs.set(inPlaceAttrName, UnitAttr::get(&getContext()));
      all.push_back(attrs.getDictionary(&getContext()));
    }
    function.setAllResultAttrs(all);
  }
};
} // namespace

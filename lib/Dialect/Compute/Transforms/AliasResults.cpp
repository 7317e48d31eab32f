//===- AliasResults.cpp - New values in the buffers of the old ------------===//

#include "dtensor/Dialect/Compute/Transforms/Buffers.h"
#include "dtensor/Dialect/Compute/Transforms/Passes.h"
#include "dtensor/Dialect/DTensor/IR/DTensor.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_ALIASRESULTSPASS
#include "dtensor/Dialect/Compute/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

static bool isViewOf(Value view, Value buffer) {
  while (auto op = view.getDefiningOp<ViewLikeOpInterface>())
    view = op.getViewSource();
  return view == buffer;
}

/// Whether `op` touches each element of `old` only in the iteration that writes
/// the same element of `next`.
static bool updatesEachElement(linalg::GenericOp op, Value old, Value next) {
  auto touches = [&](Value value) {
    return isViewOf(value, old) || isViewOf(value, next);
  };
  WalkResult loads = op.getBody()->walk([&](Operation *nested) {
    return llvm::any_of(nested->getOperands(), touches)
               ? WalkResult::interrupt()
               : WalkResult::advance();
  });
  if (loads.wasInterrupted() || op.getNumReductionLoops() > 0)
    return false;

  // With identity maps all shapes are the loops', so equal indices of whole
  // buffers are equal addresses.
  return llvm::all_of(op->getOpOperands(), [&](OpOperand &operand) {
    if (!touches(operand.get()))
      return true;
    return getWholeSource(operand.get()) ==
               (op.isDpsInit(&operand) ? next : old) &&
           op.getMatchingIndexingMap(&operand).isIdentity();
  });
}

namespace {
struct AliasResults : dtensor::impl::AliasResultsPassBase<AliasResults> {
  /// Whether `next` may be at the address of `old`.
  bool tryAlias(Value old, Value next,
                const DenseMap<Value, Lifetime> &lifetimes) {
    Operation *lastRead = lifetimes.lookup(old).last;
    Operation *firstWrite = lifetimes.lookup(next).first;
    if (lastRead != firstWrite)
      return !lastRead || lastRead->isBeforeInBlock(firstWrite);
    auto update = dyn_cast<linalg::GenericOp>(firstWrite);
    if (!update || !updatesEachElement(update, old, next))
      return false;
    if (linalg::isaCopyOpInterface(update))
      update->setAttr(inPlaceAttrName, UnitAttr::get(&getContext()));
    return true;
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
      memref::AllocOp next = getWholeAllocation(result);
      if (written && next && taken.insert(*written).second &&
          tryAlias(function.getArgument(*written), next, lifetimes))
        attrs.set(inPlaceAttrName, UnitAttr::get(&getContext()));
      all.push_back(attrs.getDictionary(&getContext()));
    }
    function.setAllResultAttrs(all);
  }
};
} // namespace

//===- AliasResults.cpp - New values in the buffers of the old ------------===//

#include "Overwriting.h"
#include "dtensor/Dialect/Compute/Transforms/Buffers.h"
#include "dtensor/Dialect/Compute/Transforms/Passes.h"
#include "dtensor/Dialect/DTensor/IR/DTensor.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_ALIASRESULTSPASS
#include "dtensor/Dialect/Compute/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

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

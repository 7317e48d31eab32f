//===- ImportConstants.cpp - Constant weights as arguments ----------------===//

#include "dtensor/Dialect/DTensor/IR/ConstantAttrs.h"
#include "dtensor/Dialect/DTensor/IR/DTensor.h"
#include "dtensor/Dialect/DTensor/Import/Passes.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "llvm/ADT/MapVector.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_IMPORTCONSTANTSPASS
#include "dtensor/Dialect/DTensor/Import/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

/// A smaller constant with no name is not worth sharding, and passes can do
/// more with it if they see its values.
static constexpr int64_t minElements = 4096;

static bool isAnnotated(Operation *op) {
  return op->hasAttr(attr_names::layout) || op->hasAttr(attr_names::parameter);
}

static bool isWeight(Operation *op) {
  ElementsAttr value = getConstantElements(op);
  if (!value || isAnnotated(op))
    return value != nullptr;
  if (isa<DenseResourceElementsAttr>(value))
    return value.getNumElements() > 1;
  return isa<FloatType>(value.getElementType()) && !value.isSplat() &&
         value.getNumElements() >= minElements;
}

static DictionaryAttr getArgumentAttrs(Operation *op) {
  NamedAttrList attrs;
  attrs.set(attr_names::constant, getConstantElements(op));
  if (ArrayAttr paths = getConstantPaths(op))
    attrs.set(attr_names::parameter, paths);
  else
    attrs.set(attr_names::name, StringAttr::get(op->getContext(), "constant"));
  if (Attribute layout = op->getAttr(attr_names::layout))
    attrs.set(attr_names::layout, layout);
  return attrs.getDictionary(op->getContext());
}

/// The place of the constants is before the sizes. A joint graph's is before
/// its tangents, where they would also take a place in the backward.
static bool isJoint(func::FuncOp function) {
  return llvm::any_of(llvm::seq(function.getNumResults()), [&](unsigned index) {
    return function.getResultAttr(index, attr_names::gradientOf) != nullptr;
  });
}

static LogicalResult importConstants(func::FuncOp function) {
  bool mayLift = !isJoint(function);
  // Inlining has copied the constants of a function for each of its calls.
  llvm::MapVector<DictionaryAttr, SmallVector<Operation *, 1>> constants;
  WalkResult walk =
      function.walk<WalkOrder::PreOrder>([&](Operation *op) -> WalkResult {
        if (isa<LocalMapOp, linalg::LinalgOp>(op))
          return WalkResult::skip();
        if (!isWeight(op))
          return WalkResult::advance();
        if (mayLift)
          constants[getArgumentAttrs(op)].push_back(op);
        else if (op->hasAttr(attr_names::layout))
          return emitError(op->getLoc(),
                           "a constant of a joint graph cannot have a layout; "
                           "redistribute it, or make it an argument");
        return WalkResult::advance();
      });
  if (walk.wasInterrupted() || constants.empty())
    return failure(walk.wasInterrupted());

  unsigned first = function.getNumArguments() - getNumSizes(function);
  SmallVector<Type> types;
  SmallVector<Location> locs;
  for (ArrayRef<Operation *> ops : llvm::make_second_range(constants)) {
    types.push_back(ops.front()->getResultTypes().front());
    locs.push_back(ops.front()->getLoc());
  }
  if (failed(function.insertArguments(
          SmallVector<unsigned>(types.size(), first), types,
          llvm::to_vector_of<DictionaryAttr>(llvm::make_first_range(constants)),
          locs)))
    return failure();
  for (auto [index, ops] :
       llvm::enumerate(llvm::make_second_range(constants))) {
    for (Operation *op : ops) {
      op->getResult(0).replaceAllUsesWith(function.getArgument(first + index));
      op->erase();
    }
  }
  return success();
}

namespace {
struct ImportConstantsPass
    : dtensor::impl::ImportConstantsPassBase<ImportConstantsPass> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (function.isPublic() && function.getBody().hasOneBlock() &&
        !function->hasAttr(attr_names::perRank) &&
        failed(importConstants(function)))
      signalPassFailure();
  }
};
} // namespace

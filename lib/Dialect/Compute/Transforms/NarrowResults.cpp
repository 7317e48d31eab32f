//===- NarrowResults.cpp - Ops that round their own results ---------------===//

#include "Indexing/Permutations.h"
#include "dtensor/Dialect/Compute/IR/LibraryOps.h"
#include "dtensor/Dialect/Compute/Transforms/Passes.h"
#include "dtensor/Dialect/Utils/Generics.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/TypeUtilities.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_NARROWRESULTSPASS
#include "dtensor/Dialect/Compute/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;

/// Whether `op` does nothing but convert each element with a `CastOp`.
template <typename CastOp>
static bool isConversion(linalg::GenericOp op) {
  if (!op || !op.isSingleInputOutput() || !op.hasPureTensorSemantics() ||
      !llvm::all_of(op.getIndexingMapsArray(),
                    [](AffineMap map) { return map.isIdentity(); }))
    return false;
  Block &body = *op.getBody();
  auto conversion = dyn_cast<CastOp>(body.front());
  return conversion && conversion.getIn() == body.getArgument(0) &&
         !conversion->hasAttr("roundingmode") &&
         conversion->getNextNode() == body.getTerminator() &&
         body.getTerminator()->getOperand(0) == conversion;
}

/// Returns the only user of `wide`, if that just rounds it to bf16 or f16.
static linalg::GenericOp findRounding(Value wide) {
  auto user = wide.hasOneUse() ? dyn_cast<linalg::GenericOp>(*wide.user_begin())
                               : nullptr;
  if (!isConversion<arith::TruncFOp>(user) || user->getOperand(0) != wide)
    return nullptr;
  auto narrow = cast<ShapedType>(user->getResultTypes()[0]);
  Type element = narrow.getElementType();
  return wide.getType() == narrow.clone(compute::getWideType(element))
             ? user
             : nullptr;
}

static Value buildEmpty(Operation *before, Value like, Type element) {
  OpBuilder builder(before);
  return tensor::EmptyOp::create(
      builder, before->getLoc(),
      tensor::getMixedSizes(builder, before->getLoc(), like), element);
}

/// Makes the op that `rounding` reads write to `init` instead.
static void absorbRounding(linalg::GenericOp rounding, Value init) {
  auto result = cast<OpResult>(rounding->getOperand(0));
  cast<DestinationStyleOpInterface>(result.getOwner())
      .getTiedOpOperand(result)
      ->set(init);
  result.setType(init.getType());
  rounding.getResult(0).replaceAllUsesWith(result);
  rounding.erase();
}

/// A scatter reads its destination, so that must be exact in the narrow type.
/// An embedding's gradient then needs no table in f32.
static void narrowScatter(compute::ScatterOp op) {
  linalg::GenericOp rounding = op.getAccumulate() && op.hasPureTensorSemantics()
                                   ? findRounding(op.getResult(0))
                                   : nullptr;
  if (!rounding)
    return;
  Value dest = op.getOutputs().front();
  Type type = rounding->getResultTypes()[0];
  if (auto extension = dest.getDefiningOp<linalg::GenericOp>();
      isConversion<arith::ExtFOp>(extension) &&
      extension->getOperand(0).getType() == type)
    return absorbRounding(rounding, extension->getOperand(0));
  if (!dtensor::isFloatZeros(dest))
    return;
  Type element = getElementTypeOrSelf(type);
  Value empty = buildEmpty(op, dest, element);
  OpBuilder builder(op);
  Value zero = arith::ConstantOp::create(builder, op.getLoc(),
                                         builder.getZeroAttr(element));
  absorbRounding(rounding, dtensor::buildFill(builder, zero, empty));
}

static void narrow(DestinationStyleOpInterface op, OpResult result) {
  Type element = getElementTypeOrSelf(op->getOperand(0));
  if (linalg::GenericOp rounding = findRounding(result);
      rounding && getElementTypeOrSelf(rounding.getResult(0)) == element)
    absorbRounding(rounding,
                   buildEmpty(op, op.getTiedOpOperand(result)->get(), element));
}

namespace {
struct NarrowResults : dtensor::impl::NarrowResultsPassBase<NarrowResults> {
  void runOnOperation() override {
    auto ops = llvm::filter_to_vector(
        getOperation().getOps<DestinationStyleOpInterface>(),
        [](Operation *op) {
          return isa<compute::AttentionBackwardOp, compute::GroupedMatmulOp>(
              op);
        });
    for (DestinationStyleOpInterface op : ops)
      for (OpResult result : op->getResults())
        narrow(op, result);
    llvm::for_each(llvm::to_vector(getOperation().getOps<compute::ScatterOp>()),
                   narrowScatter);
  }
};
} // namespace

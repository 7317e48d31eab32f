//===- Normalize.cpp - Spelling tensor ops so that they have rules --------===//

#include "Graph.h"
#include "dtensor/Dialect/DTensor/Transforms/Passes.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Linalg/Transforms/Transforms.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Transforms/WalkPatternRewriteDriver.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_NORMALIZEPASS
#include "dtensor/Dialect/DTensor/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

static LogicalResult fillSplat(arith::ConstantOp op,
                               PatternRewriter &rewriter) {
  auto splat = dyn_cast<SplatElementsAttr>(op.getValue());
  if (!splat || !isUnplaced(op.getType()) ||
      !splat.getElementType().isSignlessIntOrFloat())
    return failure();
  Value scalar = arith::ConstantOp::create(rewriter, op.getLoc(),
                                           splat.getSplatValue<TypedAttr>());
  Value empty = tensor::EmptyOp::create(rewriter, op.getLoc(), op.getType(),
                                        ValueRange());
  rewriter.replaceOpWithNewOp<linalg::FillOp>(op, scalar, empty);
  return success();
}

static LogicalResult decomposeSoftmax(linalg::SoftmaxOp op,
                                      PatternRewriter &rewriter) {
  if (!op.hasPureTensorSemantics())
    return failure();
  FailureOr<SmallVector<Value>> results = op.decomposeOperation(rewriter);
  if (failed(results))
    return failure();
  rewriter.replaceOp(op, *results);
  return success();
}

static LogicalResult foldStaticDim(tensor::DimOp op,
                                   PatternRewriter &rewriter) {
  auto type = dyn_cast<RankedTensorType>(op.getSource().getType());
  std::optional<int64_t> dim = op.getConstantIndex();
  if (!type || !dim || *dim < 0 || *dim >= type.getRank() ||
      type.isDynamicDim(*dim))
    return failure();
  rewriter.replaceOpWithNewOp<arith::ConstantIndexOp>(op,
                                                      type.getDimSize(*dim));
  return success();
}

/// A tensor that only lends its shape to a result should not count as used.
static void detachDestinations(linalg::LinalgOp op) {
  OpBuilder builder(op);
  for (OpOperand &init : op.getDpsInitsMutable()) {
    auto type = dyn_cast<RankedTensorType>(init.get().getType());
    if (type && type.hasStaticShape() &&
        !op.payloadUsesValueFromOperand(&init) &&
        op.getMatchingIndexingMap(&init).isPermutation() &&
        !init.get().getDefiningOp<tensor::EmptyOp>())
      init.set(
          tensor::EmptyOp::create(builder, op.getLoc(), type, ValueRange()));
  }
}

namespace {
struct NormalizePass : dtensor::impl::NormalizePassBase<NormalizePass> {
  LogicalResult initialize(MLIRContext *context) override {
    RewritePatternSet set(context);
    set.add(fillSplat).add(decomposeSoftmax).add(foldStaticDim);
    set.add<linalg::DecomposePadOpPattern>(context);
    linalg::populateElementwiseToLinalgConversionPatterns(set);
    patterns = std::move(set);
    return success();
  }

  // The greedy driver would fold, and upstream's folds do not mind layouts.
  void runOnOperation() override {
    if (!isGlobalGraph(getOperation()))
      return;
    walkAndApplyPatterns(getOperation(), patterns);
    getOperation().walk(detachDestinations);
  }

  FrozenRewritePatternSet patterns;
};
} // namespace

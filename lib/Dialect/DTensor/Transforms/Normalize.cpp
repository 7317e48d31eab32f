//===- Normalize.cpp - Spelling tensor ops so that they have rules --------===//

#include "Graph.h"
#include "dtensor/Dialect/DTensor/Transforms/Passes.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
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

/// Makes a computed offset that is out of range an error when the program runs,
/// and not a stray access.
static LogicalResult guardOffsets(OffsetSizeAndStrideOpInterface op,
                                  ShapedType whole) {
  if (op.getOffsets().empty() && op.getStrides().empty())
    return success();
  if (!op.getStrides().empty() || !op.getSizes().empty() ||
      !whole.hasStaticShape())
    return emitError(op.getLoc())
           << "only the offsets of a slice may be computed";
  ImplicitLocOpBuilder b(op.getLoc(), op);
  for (auto [dim, length, stride] :
       llvm::enumerate(op.getStaticSizes(), op.getStaticStrides())) {
    if (!op.isDynamicOffset(dim))
      continue;
    int64_t last =
        whole.getDimSize(dim) - (length == 0 ? 0 : (length - 1) * stride + 1);
    if (stride < 1 || last < 0)
      return emitError(op.getLoc())
             << "this slice fits " << whole << " at no offset";
    OpOperand &offset = op->getOpOperand(op.getIndexOfDynamicOffset(dim));
    Value clamped = arith::MinUIOp::create(
        b, offset.get(), arith::ConstantIndexOp::create(b, last));
    Value empty =
        tensor::EmptyOp::create(b, ArrayRef<int64_t>(), b.getI1Type());
    linalg::GenericOp::create(
        b, empty.getType(), ValueRange(), empty, b.getEmptyAffineMap(),
        ArrayRef<utils::IteratorType>(),
        [&](OpBuilder &, Location, ValueRange) {
          Value fits = arith::CmpIOp::create(b, arith::CmpIPredicate::eq,
                                             offset.get(), clamped);
          cf::AssertOp::create(b, fits,
                               "the offset of a slice is out of range");
          linalg::YieldOp::create(b, fits);
        });
    offset.set(clamped);
  }
  return success();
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
    for (Operation &op : getOperation().front()) {
      ShapedType whole;
      if (auto extract = dyn_cast<tensor::ExtractSliceOp>(op))
        whole = extract.getSourceType();
      else if (auto insert = dyn_cast<tensor::InsertSliceOp>(op))
        whole = insert.getDestType();
      if (whole &&
          failed(guardOffsets(cast<OffsetSizeAndStrideOpInterface>(op), whole)))
        return signalPassFailure();
    }
  }

  FrozenRewritePatternSet patterns;
};
} // namespace

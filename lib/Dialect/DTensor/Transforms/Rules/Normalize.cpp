//===- Normalize.cpp - Rewrites ops into ones with sharding rules ---------===//

#include "Graph.h"
#include "Rules/Accumulators.h"
#include "Rules/SizeChecks.h"
#include "dtensor/Analysis/StrictVerifier.h"
#include "dtensor/Dialect/DTensor/IR/RecomputationAttrs.h"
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

/// Returns `dest` with `scalar` inserted at `position`, using only ops that
/// have sharding rules.
static Value insertElement(ImplicitLocOpBuilder b, Value scalar, Value dest,
                           ArrayRef<OpFoldResult> position) {
  if (position.empty())
    return linalg::FillOp::create(b, scalar, dest).result();
  SmallVector<OpFoldResult> ones(position.size(), b.getIndexAttr(1));
  Value empty = tensor::EmptyOp::create(b, ones, scalar.getType());
  Value element = linalg::FillOp::create(b, scalar, empty).result();
  return tensor::InsertSliceOp::create(b, element, dest, position, ones, ones);
}

static LogicalResult insertSlice(tensor::InsertOp op,
                                 PatternRewriter &rewriter) {
  rewriter.replaceOp(op, insertElement({op.getLoc(), rewriter}, op.getScalar(),
                                       op.getDest(),
                                       getAsOpFoldResult(op.getIndices())));
  return success();
}

static LogicalResult insertSlices(tensor::FromElementsOp op,
                                  PatternRewriter &rewriter) {
  ImplicitLocOpBuilder b(op.getLoc(), rewriter);
  Value result = tensor::EmptyOp::create(b, op.getType(), ValueRange());
  for (auto [index, scalar] : llvm::enumerate(op.getElements())) {
    SmallVector<int64_t> position =
        coordinatesOf(op.getType().getShape(), static_cast<int64_t>(index));
    result = insertElement(b, scalar, result,
                           getAsIndexOpFoldResult(b.getContext(), position));
  }
  rewriter.replaceOp(op, result);
  return success();
}

static LogicalResult decomposeSoftmax(linalg::SoftmaxOp op,
                                      PatternRewriter &rewriter) {
  if (!op.hasPureTensorSemantics())
    return failure();
  // Upstream's decomposition assumes that the input and the output have the
  // same type, including the layout.
  if (op.getInput().getType() != op.getOutput().getType())
    op.getInputMutable().assign(tensor::CastOp::create(
        rewriter, op.getLoc(), op.getOutput().getType(), op.getInput()));
  FailureOr<SmallVector<Value>> results = op.decomposeOperation(rewriter);
  if (failed(results))
    return failure();
  rewriter.replaceOp(op, *results);
  return success();
}

/// Moves the layout on a pad's result to a cast after it, because upstream's
/// decomposition of the pad would drop it.
static void detachLayout(tensor::PadOp op) {
  RankedTensorType type = op.getType();
  if (!type.getEncoding())
    return;
  OpBuilder builder(op->getBlock(), std::next(op->getIterator()));
  auto cast = tensor::CastOp::create(builder, op.getLoc(), type, op);
  op.getResult().replaceAllUsesExcept(cast, cast);
  op.getResult().setType(type.dropEncoding());
}

/// Erases an insertion of an empty tensor. Decomposing the pad of an empty
/// tensor creates one, at an offset that upstream's verifier finds out of
/// range.
static void dropEmptyInsertion(tensor::InsertSliceOp op) {
  if (!llvm::is_contained(op.getSourceType().getShape(), 0))
    return;
  op.replaceAllUsesWith(op.getDest());
  op.erase();
}

static void resolveQuery(tensor::DimOp op, Shapes &shapes) {
  AffineExpr size = shapes.lift(op.getResult());
  if (!Shapes::dependsOnlyOnSizes(size))
    return;
  op.replaceAllUsesWith(
      SizeBuilder(OpBuilder(op), op.getLoc(), shapes).build(size));
  shapes.erase(op);
}

/// Replaces each destination that only provides a shape by a `tensor.empty`, so
/// that the original tensor no longer counts as used.
static void detachDestinations(linalg::LinalgOp op, Shapes &shapes) {
  OpBuilder builder(op);
  for (OpOperand &init : op.getDpsInitsMutable()) {
    auto type = dyn_cast<RankedTensorType>(init.get().getType());
    if (type &&
        llvm::all_of(shapes.getShape(init.get()), Shapes::dependsOnlyOnSizes) &&
        !op.payloadUsesValueFromOperand(&init) &&
        op.getMatchingIndexingMap(&init).isPermutation() &&
        !init.get().getDefiningOp<tensor::EmptyOp>())
      init.set(shapes.buildEmpty(builder, op.getLoc(), init.get(), type));
  }
}

/// Erases what a checkpoint repeats in vain, such as a layer's last matmul. An
/// op with effects goes too, since the forward has had those.
static void eraseUnusedRecomputation(Block &body) {
  SetVector<Operation *> recomputed;
  for (Operation &op : body)
    if (op.hasAttr(attr_names::recomputation) ||
        llvm::any_of(getInputs(&op), [&](Value input) {
          return recomputed.contains(input.getDefiningOp());
        }))
      recomputed.insert(&op);
  for (Operation *op : llvm::reverse(recomputed))
    if (op->getNumResults() > 0 && op->use_empty())
      op->erase();
}

namespace {
struct NormalizePass : dtensor::impl::NormalizePassBase<NormalizePass> {
  LogicalResult initialize(MLIRContext *context) override {
    RewritePatternSet set(context);
    set.add(fillSplat).add(insertSlice).add(insertSlices).add(decomposeSoftmax);
    set.add<linalg::DecomposePadOpPattern>(context);
    linalg::populateElementwiseToLinalgConversionPatterns(set);
    patterns = std::move(set);
    return success();
  }

  // This avoids the greedy driver, because it folds and upstream's folds ignore
  // layouts.
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (failed(verifyAllStrictly(function)))
      return signalPassFailure();
    if (!isGlobalGraph(function))
      return;
    eraseUnusedRecomputation(function.front());
    function.walk(detachLayout);
    walkAndApplyPatterns(function, patterns);
    function.walk(dropEmptyInsertion);
    widenAccumulators(function);
    Shapes shapes(function);
    function.walk([&](tensor::DimOp op) { resolveQuery(op, shapes); });
    function.walk([&](linalg::LinalgOp op) { detachDestinations(op, shapes); });
    if (failed(insertSizeChecks(function, shapes)))
      signalPassFailure();
  }

  FrozenRewritePatternSet patterns;
};
} // namespace

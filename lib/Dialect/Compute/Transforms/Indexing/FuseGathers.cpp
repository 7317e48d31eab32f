//===- FuseGathers.cpp - Fusion through computed indices ------------------===//
//
// Elementwise fusion follows indexing maps, so it stops at `tensor.extract`.
// This pass goes on from there: `(x * w)[p]` becomes `x[p] * w[p]`.
//
//===----------------------------------------------------------------------===//

#include "Indexing/Permutations.h"
#include "dtensor/Analysis/Buffers.h"
#include "dtensor/Dialect/Compute/Transforms/Passes.h"
#include "dtensor/Dialect/Utils/Generics.h"
#include "dtensor/Dialect/Utils/LocalSizes.h"
#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/TypeUtilities.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_FUSEGATHERSPASS
#include "dtensor/Dialect/Compute/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;
using linalg::GenericOp;

/// Limits on the bodies that this pass makes.
static constexpr size_t maxBodyOps = 192;
static constexpr int64_t maxTerms = 16;

static size_t countOps(GenericOp op) {
  return op.getBody()->getOperations().size();
}

/// Copies the body of `op` for the iteration `loops`, and returns what it
/// yields. The operands that `elements` lacks are read with `tensor.extract`.
static Value cloneIteration(ImplicitLocOpBuilder &b, GenericOp op,
                            ValueRange loops, IRMapping elements) {
  for (OpOperand *input : op.getDpsInputOperands()) {
    Value argument = op.getMatchingBlockArgument(input);
    if (elements.contains(argument) || argument.use_empty())
      continue;
    SmallVector<Value> indices;
    for (AffineExpr expr : op.getMatchingIndexingMap(input).getResults()) {
      auto loop = dyn_cast<AffineDimExpr>(expr);
      indices.push_back(loop ? loops[loop.getPosition()]
                             : arith::ConstantIndexOp::create(b, 0));
    }
    elements.map(argument, op.isScalar(input) ? input->get()
                                              : tensor::ExtractOp::create(
                                                    b, input->get(), indices));
  }
  for (Operation &inner : op.getBody()->without_terminator()) {
    if (auto index = dyn_cast<linalg::IndexOp>(inner))
      elements.map(index.getResult(), loops[index.getDim()]);
    else
      b.clone(inner, elements);
  }
  return elements.lookupOrDefault(op.getBody()->getTerminator()->getOperand(0));
}

static bool hasNestedRegions(GenericOp op) {
  return llvm::any_of(*op.getBody(), [](Operation &inner) {
    return inner.getNumRegions() > 0;
  });
}

/// Elementwise fusion passes each `linalg.index` through an `affine.apply`,
/// which would hide that an extract follows a loop.
static void foldIndexMaps(GenericOp op) {
  for (Operation &inner : llvm::make_early_inc_range(*op.getBody())) {
    auto apply = dyn_cast<affine::AffineApplyOp>(inner);
    if (auto dim = apply ? dyn_cast<AffineDimExpr>(apply.getMap().getResult(0))
                         : nullptr) {
      apply.replaceAllUsesWith(apply.getOperand(dim.getPosition()));
      apply.erase();
    }
  }
}

//===----------------------------------------------------------------------===//
// Producers
//===----------------------------------------------------------------------===//

/// Whether `op` belongs in the epilogue of a matmul that it reads.
static bool followsMatmul(GenericOp op) {
  return llvm::any_of(op.getInputs(), [](Value input) {
    while (isa_and_present<tensor::ExpandShapeOp, tensor::CollapseShapeOp>(
        input.getDefiningOp()))
      input = input.getDefiningOp()->getOperand(0);
    auto producer = input.getDefiningOp<GenericOp>();
    return producer && isMatmul(producer);
  });
}

/// Whether a row of the result of `op` can be computed from rows of its inputs,
/// with no effects.
static bool computesRows(GenericOp op) {
  if (!hasSimpleMaps(op) || !op.getIndexingMapsArray().back().isIdentity() ||
      op.payloadUsesValueFromOperand(op.getDpsInitOperand(0)) ||
      !isMemoryEffectFree(op) || hasNestedRegions(op) || op.getNumLoops() == 0)
    return false;
  AffineExpr inner = getAffineDimExpr(op.getNumLoops() - 1, op.getContext());
  return llvm::all_of(op.getIndexingMapsArray(), [&](AffineMap map) {
    std::optional<unsigned> position = map.getResultPosition(inner);
    return !position || *position + 1 == map.getNumResults();
  });
}

static SmallVector<AffineExpr> getLoopSizes(GenericOp op, Shapes &shapes) {
  return llvm::map_to_vector(llvm::seq(op.getNumLoops()), [&](unsigned loop) {
    auto [operand, dim] = getIndexedDim(op, loop);
    return shapes.getSize(operand, dim);
  });
}

/// Whether `op` has no more iterations than `other`.
static bool isNoLarger(GenericOp op, GenericOp other, Shapes &shapes) {
  auto count = [&](GenericOp each) {
    AffineExpr product = shapes.constant(1);
    for (AffineExpr size : getLoopSizes(each, shapes))
      product = product * size;
    return product;
  };
  return shapes.isNonNegative(count(other) - count(op));
}

/// The indices into the source of `collapse` that correspond to `indices`.
static SmallVector<Value> expandIndices(ImplicitLocOpBuilder &b,
                                        tensor::CollapseShapeOp collapse,
                                        ValueRange indices) {
  SmallVector<Value> expanded(collapse.getSrcType().getRank());
  for (auto [index, group] :
       llvm::zip_equal(indices, collapse.getReassociationIndices())) {
    Value rest = index;
    for (int64_t dim : llvm::reverse(ArrayRef(group).drop_front())) {
      Value size = arith::ConstantIndexOp::create(
          b, collapse.getSrcType().getDimSize(dim));
      expanded[dim] = b.createOrFold<arith::RemUIOp>(rest, size);
      rest = b.createOrFold<arith::DivUIOp>(rest, size);
    }
    expanded[group.front()] = rest;
  }
  return expanded;
}

/// Whether `collapse` keeps rows whole, and has only constants to divide by.
static bool canLookThrough(tensor::CollapseShapeOp collapse) {
  SmallVector<ReassociationIndices> groups = collapse.getReassociationIndices();
  return !groups.empty() && groups.back().size() == 1 &&
         llvm::all_of(groups, [&](ArrayRef<int64_t> group) {
           return llvm::all_of(group.drop_front(), [&](int64_t dim) {
             return collapse.getSrcType().getDimSize(dim) > 0;
           });
         });
}

/// Returns `element`, or zero where `extract` is out of bounds.
static Value zeroOutOfBounds(ImplicitLocOpBuilder &b, tensor::ExtractOp extract,
                             Value element, Shapes &shapes) {
  auto gather = extract->getParentOfType<GenericOp>();
  SmallVector<AffineExpr> loopSizes = getLoopSizes(gather, shapes);
  Value table = extract.getTensor();
  for (auto [dim, index] : llvm::enumerate(extract.getIndices())) {
    if (auto loop = index.getDefiningOp<linalg::IndexOp>();
        loop && shapes.isNonNegative(shapes.getSize(table, dim) -
                                     loopSizes[loop.getDim()]))
      continue;
    Value size =
        OpBuilder(gather).createOrFold<tensor::DimOp>(b.getLoc(), table, dim);
    element = arith::SelectOp::create(
        b, arith::CmpIOp::create(b, arith::CmpIPredicate::ult, index, size),
        element,
        arith::ConstantOp::create(b, b.getZeroAttr(element.getType())));
  }
  return element;
}

/// Replaces `extract`, in the body of `gather`, by the computation of its
/// element, if that moves fewer bytes.
static void inlineProducer(GenericOp gather, tensor::ExtractOp extract,
                           Shapes &shapes) {
  Value table = extract.getTensor();
  auto collapse = table.getDefiningOp<tensor::CollapseShapeOp>();
  if (!table.hasOneUse() || (collapse && !canLookThrough(collapse)))
    return;
  auto producer =
      (collapse ? collapse.getSrc() : table).getDefiningOp<GenericOp>();
  if (!producer || !producer->hasOneUse() || !computesRows(producer) ||
      followsMatmul(producer) || !isNoLarger(gather, producer, shapes) ||
      countOps(gather) + countOps(producer) > maxBodyOps)
    return;

  ImplicitLocOpBuilder b(extract.getLoc(), extract);
  SmallVector<Value> indices = extract.getIndices();
  if (collapse)
    indices = expandIndices(b, collapse, indices);
  Value element = cloneIteration(b, producer, indices, {});
  extract.replaceAllUsesWith(zeroOutOfBounds(b, extract, element, shapes));
  shapes.erase(extract);
}

//===----------------------------------------------------------------------===//
// Short sums
//===----------------------------------------------------------------------===//

/// Replaces `op` by an elementwise generic, if it reduces a few gathered rows.
static void unrollReduction(GenericOp op, Shapes &shapes) {
  SmallVector<unsigned> reduced;
  op.getReductionDims(reduced);
  if (reduced.size() != 1 || !hasSimpleMaps(op) || hasNestedRegions(op))
    return;
  unsigned termLoop = reduced.front();
  int64_t terms = op.getStaticLoopRanges()[termLoop];
  auto fill = op.getOutputs().front().getDefiningOp<GenericOp>();
  Value first = fill ? getFillValue(fill) : nullptr;
  AffineMap resultMap = op.getIndexingMapsArray().back();
  auto readsRows = [&](tensor::ExtractOp extract) {
    auto loop =
        extract.getIndices().empty()
            ? nullptr
            : extract.getIndices().back().getDefiningOp<linalg::IndexOp>();
    return loop && loop.getDim() != termLoop;
  };
  if (terms < 1 || terms > maxTerms || countOps(op) * terms > maxBodyOps ||
      !resultMap.isProjectedPermutation() ||
      resultMap.getNumResults() + 1 != op.getNumLoops() ||
      llvm::none_of(op.getOps<tensor::ExtractOp>(), readsRows))
    return;

  // The new op has a loop for each dimension of the result. It keeps the inputs
  // that are the same for all terms.
  AffineMap toLoops = inverseAndBroadcastProjectedPermutation(resultMap);
  SmallVector<Value> inputs, arguments;
  SmallVector<AffineMap> maps;
  for (OpOperand *input : op.getDpsInputOperands()) {
    AffineMap map = op.getMatchingIndexingMap(input);
    if (map.isFunctionOfDim(termLoop))
      continue;
    inputs.push_back(input->get());
    arguments.push_back(op.getMatchingBlockArgument(input));
    maps.push_back(map.compose(toLoops));
  }
  maps.push_back(resultMap.compose(toLoops));

  // Unless the sums start from a constant, their start is one more input.
  ImplicitLocOpBuilder b(op.getLoc(), op);
  Value init = first ? fill.getOutputs().front() : op.getOutputs().front();
  if (!first) {
    inputs.push_back(init);
    maps.push_back(resultMap.compose(toLoops));
    init =
        tensor::EmptyOp::create(b, tensor::getMixedSizes(b, b.getLoc(), init),
                                getElementTypeOrSelf(init));
  }
  auto buildBody = [&](OpBuilder &, Location, ValueRange elements) {
    SmallVector<Value> loops(op.getNumLoops());
    for (unsigned dim : llvm::seq(resultMap.getNumResults()))
      loops[resultMap.getDimPosition(dim)] = linalg::IndexOp::create(b, dim);
    IRMapping known;
    known.map(arguments, elements.take_front(arguments.size()));
    Value total = first ? first : elements[arguments.size()];
    for (int64_t term : llvm::seq(terms)) {
      loops[termLoop] = arith::ConstantIndexOp::create(b, term);
      known.map(op.getRegionOutputArgs().front(), total);
      total = cloneIteration(b, op, loops, known);
    }
    linalg::YieldOp::create(b, total);
  };
  op->replaceAllUsesWith(GenericOp::create(
      b, op.getResultTypes(), inputs, init, maps,
      SmallVector<utils::IteratorType>(resultMap.getNumResults(),
                                       utils::IteratorType::parallel),
      buildBody));
  shapes.erase(op);
}

namespace {
struct FuseGathers : dtensor::impl::FuseGathersPassBase<FuseGathers> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (failed(verifyStraightLine(function)))
      return signalPassFailure();
    auto gathers =
        llvm::filter_to_vector(function.getOps<GenericOp>(), [](GenericOp op) {
          return op.hasPureTensorSemantics() &&
                 !op.getOps<tensor::ExtractOp>().empty();
        });
    if (gathers.empty())
      return markAllAnalysesPreserved();

    llvm::for_each(gathers, foldIndexMaps);
    Shapes shapes(function);
    for (GenericOp gather : gathers) {
      if (!hasSimpleMaps(gather))
        continue;
      for (auto extract : llvm::to_vector(gather.getOps<tensor::ExtractOp>()))
        inlineProducer(gather, extract, shapes);
      unrollReduction(gather, shapes);
    }
    if (failed(resolveSizes(function)))
      return signalPassFailure();
    eraseDeadOps(function);
  }
};
} // namespace

//===- ImportLinalg.cpp - Canonicalizes torch-mlir's dynamic shapes -------===//

#include "dtensor/Analysis/Shapes.h"
#include "dtensor/Dialect/DTensor/Import/Passes.h"
#include "dtensor/Dialect/Utils/Generics.h"
#include "mlir/Dialect/Affine/Utils.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/Linalg/Transforms/Transforms.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Iterators.h"
#include "mlir/IR/Matchers.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_IMPORTLINALGPASS
#include "dtensor/Dialect/DTensor/Import/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;

/// The range and the typical value given to a size that the graph does not
/// describe.
static constexpr std::array<int64_t, 2> defaultRange = {1, int64_t{1} << 31};
static constexpr int64_t defaultTypical = 16;

/// Adds a symbolic size for each `?` of an argument, named as in "x.1" or
/// "arg0.1".
static LogicalResult declareSizes(func::FuncOp function) {
  Builder b(function);
  unsigned numTensors = function.getNumArguments();
  for (unsigned index : llvm::seq(numTensors)) {
    auto type = dyn_cast<RankedTensorType>(function.getArgumentTypes()[index]);
    if (!type || !isGlobal(type) || type.hasStaticShape() ||
        function.getArgAttr(index, attr_names::shape) ||
        function.getArgAttr(index, attr_names::tangentOf))
      continue;
    auto given = function.getArgAttrOfType<StringAttr>(index, attr_names::name);
    std::string name = given ? given.str() : "arg" + std::to_string(index);
    SmallVector<AffineExpr> shape;
    for (auto [dim, size] : llvm::enumerate(type.getShape())) {
      unsigned end = function.getNumArguments();
      bool isStatic = ShapedType::isStatic(size);
      shape.push_back(isStatic ? b.getAffineConstantExpr(size)
                               : b.getAffineSymbolExpr(end - numTensors));
      DictionaryAttr attrs = b.getDictionaryAttr(
          {{attr_names::name, b.getStringAttr(name + "." + Twine(dim))},
           {attr_names::range, b.getDenseI64ArrayAttr(defaultRange)},
           {attr_names::typical, b.getI64IntegerAttr(defaultTypical)}});
      if (!isStatic && failed(function.insertArgument(
                           end, b.getIndexType(), attrs, function.getLoc())))
        return failure();
    }
    function.setArgAttr(index, attr_names::shape,
                        AffineMapAttr::get(AffineMap::get(
                            0, function.getNumArguments() - numTensors, shape,
                            b.getContext())));
  }
  return success();
}

namespace {
/// A product of sizes, held as a coefficient and powers so that two products
/// can be compared.
struct Product {
  void multiply(AffineExpr expr) {
    if (auto constant = dyn_cast<AffineConstantExpr>(expr)) {
      coefficient *= constant.getValue();
    } else if (expr.getKind() == AffineExprKind::Mul) {
      multiply(cast<AffineBinaryOpExpr>(expr).getLHS());
      multiply(cast<AffineBinaryOpExpr>(expr).getRHS());
    } else {
      ++powers[expr];
    }
  }

  bool divides(const Product &other) const {
    return coefficient <= other.coefficient &&
           llvm::all_of(powers, [&](auto power) {
             return power.second <= other.powers.lookup(power.first);
           });
  }

  uint64_t coefficient = 1;
  DenseMap<AffineExpr, int> powers;
};
} // namespace

using Groups = SmallVector<ReassociationIndices>;

/// Groups the dimensions of both shapes, starting a new pair of groups wherever
/// the products of the sizes so far are equal. For [s0, 12] to [s0, 3, 4], that
/// gives [[0], [1]] and [[0], [1, 2]]. A dimension that the reshape leaves
/// alone gets its own group, and so can stay sharded.
static std::pair<Groups, Groups> matchDims(ArrayRef<AffineExpr> from,
                                           ArrayRef<AffineExpr> to) {
  Groups fromGroups(1), toGroups(1);
  Product fromProduct, toProduct;
  int64_t i = 0, j = 0;
  while (i < std::ssize(from) || j < std::ssize(to)) {
    bool hasBoth = i < std::ssize(from) && j < std::ssize(to);
    bool isBehind = fromProduct.divides(toProduct);
    if (hasBoth && !toGroups.back().empty() && !fromGroups.back().empty() &&
        isBehind && toProduct.divides(fromProduct)) {
      fromGroups.emplace_back();
      toGroups.emplace_back();
    }
    if (hasBoth ? fromGroups.back().empty() ||
                      (isBehind && !toGroups.back().empty())
                : i < std::ssize(from)) {
      fromProduct.multiply(from[i]);
      fromGroups.back().push_back(i++);
    } else {
      toProduct.multiply(to[j]);
      toGroups.back().push_back(j++);
    }
  }
  return {fromGroups, toGroups};
}

static Value castTo(ImplicitLocOpBuilder &b, Value tensor, Type type) {
  return tensor.getType() == type ? tensor
                                  : tensor::CastOp::create(b, type, tensor);
}

/// Rewrites a `tensor.reshape` as a `collapse_shape` and an `expand_shape`,
/// which have sharding rules.
static LogicalResult splitReshape(tensor::ReshapeOp op, Shapes &shapes) {
  auto hasDims = [](Value tensor) {
    return isUnplaced(tensor.getType()) &&
           cast<ShapedType>(tensor.getType()).getRank() > 0;
  };
  if (!hasDims(op.getSource()) || !hasDims(op))
    return success();
  SmallVector<AffineExpr> to = shapes.getShape(op);
  if (!llvm::all_of(to, Shapes::dependsOnlyOnSizes))
    return success();
  auto [fromGroups, toGroups] = matchDims(shapes.getShape(op.getSource()), to);

  ImplicitLocOpBuilder b(op.getLoc(), op);
  auto type = cast<RankedTensorType>(op.getType());
  Value value = op.getSource();
  if (std::ssize(fromGroups) < cast<ShapedType>(value.getType()).getRank())
    value = tensor::CollapseShapeOp::create(b, value, fromGroups);
  Type grouped = tensor::CollapseShapeOp::inferCollapsedType(type, toGroups);
  if (!tensor::CastOp::areCastCompatible(value.getType(), grouped))
    return emitError(op.getLoc(),
                     "this reshape changes the number of elements");
  value = castTo(b, value, grouped);
  if (toGroups.size() < to.size())
    value = tensor::ExpandShapeOp::create(b, type, value, toGroups,
                                          shapes.buildShape(b, b.getLoc(), op));
  op.replaceAllUsesWith(value);
  return success();
}

/// torch-mlir lets any `?` broadcast by indexing it with `size == 1 ? 0 : i`.
/// If the loop over `i` has that same size, this replaces the index by `i`.
static void dropBroadcast(arith::SelectOp op, Shapes &shapes) {
  auto compare = op.getCondition().getDefiningOp<arith::CmpIOp>();
  auto loop = op.getFalseValue().getDefiningOp<linalg::IndexOp>();
  if (!compare || !loop || compare.getPredicate() != arith::CmpIPredicate::eq ||
      !matchPattern(compare.getRhs(), m_One()) ||
      !matchPattern(op.getTrueValue(), m_Zero()))
    return;
  auto [operand, dim] =
      getIndexedDim(loop->getParentOfType<linalg::LinalgOp>(), loop.getDim());
  if (shapes.areEqual(shapes.lift(compare.getLhs()),
                      shapes.getSize(operand, dim)))
    op.replaceAllUsesWith(loop.getResult());
}

/// TOSA's conversion lets any `?` broadcast by a branch, which copies the
/// tensor if that size is 1. If the copy has the tensor's shape, this replaces
/// the branch by the tensor.
static void dropBroadcast(scf::IfOp op, Shapes &shapes) {
  auto compare = op.getCondition().getDefiningOp<arith::CmpIOp>();
  if (op.getNumResults() != 1 || !compare ||
      compare.getPredicate() != arith::CmpIPredicate::eq ||
      !matchPattern(compare.getRhs(), m_One()))
    return;
  Value tensor = op.elseYield().getOperand(0);
  auto copy = op.thenYield().getOperand(0).getDefiningOp<linalg::GenericOp>();
  if (!copy || copy->getNumOperands() != 2 || copy->getOperand(0) != tensor ||
      copy.getBody()->back().getOperand(0) != copy.getBody()->getArgument(0) ||
      !copy.getIndexingMapsArray().back().isIdentity())
    return;
  AffineExpr unit = shapes.lift(compare.getLhs());
  for (auto [dim, index] :
       llvm::enumerate(copy.getIndexingMapsArray().front().getResults())) {
    AffineExpr size = shapes.getSize(tensor, dim);
    if (!shapes.areEqual(size, shapes.getSize(copy.getResult(0), dim)) ||
        (index != getAffineDimExpr(dim, op.getContext()) &&
         (index != 0 || !shapes.areEqual(size, unit))))
      return;
  }
  op.getResult(0).replaceAllUsesWith(tensor);
}

/// If `op` only copies a tensor element by element with `tensor.extract`,
/// replaces its result by that tensor.
static void dropCopy(linalg::GenericOp op, Shapes &shapes) {
  if (op.getNumResults() != 1 || !op.getIndexingMapsArray().back().isIdentity())
    return;
  Value result = op.getResult(0);
  auto read =
      op.getBody()->back().getOperand(0).getDefiningOp<tensor::ExtractOp>();
  if (!read || read.getTensor().getType() != result.getType() ||
      read.getTensor().getParentBlock() == op.getBody())
    return;
  for (auto [dim, index] : llvm::enumerate(read.getIndices())) {
    auto loop = index.getDefiningOp<linalg::IndexOp>();
    if (!loop || loop.getDim() != dim ||
        !shapes.areEqual(shapes.getSize(read.getTensor(), loop.getDim()),
                         shapes.getSize(result, loop.getDim())))
      return;
  }
  result.replaceAllUsesWith(read.getTensor());
}

static void expandApply(affine::AffineApplyOp op) {
  OpBuilder builder(op);
  if (auto values = affine::expandAffineMap(builder, op.getLoc(), op.getMap(),
                                            op.getMapOperands())) {
    op->replaceAllUsesWith(*values);
    op.erase();
  }
}

/// If the integer that `op` computes depends only on the sizes, replaces it by
/// `index` arithmetic on the size arguments.
static void rebuildFromSizes(Operation *op, Shapes &shapes) {
  Value value = op->getResult(0);
  if (!value.getType().isIndex() && !value.getType().isInteger(64))
    return;
  AffineExpr expr = shapes.lift(value);
  if (!Shapes::dependsOnlyOnSizes(expr))
    return;
  ImplicitLocOpBuilder b(op->getLoc(), op);
  Value index = SizeBuilder(b, b.getLoc(), shapes).build(expr);
  value.replaceAllUsesWith(
      getValueOrCreateCastToIndexLike(b, b.getLoc(), value.getType(), index));
}

/// Simplifies the reshapes, broadcasts and size computations of `region`. It
/// erases no op, so the cache in `shapes` stays valid.
static LogicalResult simplifySizes(Region &region, Shapes &shapes) {
  for (Operation &op : region.getOps()) {
    if (auto reshape = dyn_cast<tensor::ReshapeOp>(op);
        reshape && failed(splitReshape(reshape, shapes)))
      return failure();
    if (isa<scf::ForOp, scf::WhileOp, scf::IfOp>(op))
      for (Region &nested : op.getRegions())
        if (failed(simplifySizes(nested, shapes)))
          return failure();
    if (auto generic = dyn_cast<linalg::GenericOp>(op))
      dropCopy(generic, shapes);
    else if (auto branch = dyn_cast<scf::IfOp>(op))
      dropBroadcast(branch, shapes);
    else if (isa<arith::IndexCastOp, arith::SelectOp, arith::ExtUIOp>(op))
      rebuildFromSizes(&op, shapes);
  }
  return success();
}

static LogicalResult simplifySizes(func::FuncOp function) {
  Shapes shapes(function);
  function.walk([&](arith::SelectOp op) { dropBroadcast(op, shapes); });
  return simplifySizes(function.getBody(), shapes);
}

/// Erases dead arith, linalg and tensor ops. A dead module call stays, since
/// the plan may name it.
static void eraseDeadOps(Operation *root) {
  root->walk<WalkOrder::PostOrder, ReverseIterator>([&](Operation *op) {
    if (isa_and_present<arith::ArithDialect, linalg::LinalgDialect,
                        tensor::TensorDialect>(op->getDialect()) &&
        isOpTriviallyDead(op))
      op->erase();
  });
}

namespace {
struct ImportLinalgPass
    : dtensor::impl::ImportLinalgPassBase<ImportLinalgPass> {
  LogicalResult initialize(MLIRContext *context) override {
    RewritePatternSet set(context);
    linalg::populateEraseUnusedOperandsAndResultsPatterns(set);
    eraseUnusedResults = std::move(set);
    return success();
  }

  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (!function.isPublic() || !function.getBody().hasOneBlock() ||
        function->hasAttr(attr_names::perRank))
      return;
    if (getNumSizes(function) == 0 && failed(declareSizes(function)))
      return signalPassFailure();

    function.walk(expandApply);
    bool asksForSizes = false;
    SmallVector<Operation *> partlyUsed;
    function.walk([&](Operation *op) {
      asksForSizes |= isa<tensor::DimOp, tensor::ReshapeOp>(op);
      if (isa<linalg::GenericOp>(op) && !op->use_empty() &&
          llvm::any_of(op->getResults(), std::mem_fn(&Value::use_empty)))
        partlyUsed.push_back(op);
    });
    if (!asksForSizes && partlyUsed.empty())
      return;
    if (failed(simplifySizes(function)))
      return signalPassFailure();
    // Folding is disabled because upstream's folds ignore layouts.
    std::ignore = applyOpPatternsGreedily(
        partlyUsed, eraseUnusedResults,
        GreedyRewriteConfig()
            .setStrictness(GreedyRewriteStrictness::ExistingAndNewOps)
            .enableFolding(false));
    eraseDeadOps(function);
  }

  FrozenRewritePatternSet eraseUnusedResults;
};
} // namespace

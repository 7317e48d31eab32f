//===- SizeChecks.cpp - Run-time checks of dynamic sizes ------------------===//

#include "Rules/SizeChecks.h"

#include "Graph.h"
#include "Rules/Rules.h"
#include "Rules/StatedRules.h"
#include "dtensor/Dialect/Compute/IR/Compute.h"
#include "dtensor/Dialect/Flow/IR/Flow.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace mlir::dtensor;

namespace {
class SizeChecker {
public:
  SizeChecker(func::FuncOp function, Shapes &shapes)
      : shapes(shapes), b(function.getLoc(), function.getBody()) {}

  LogicalResult check(Operation *op);
  void checkShape(Value tensor);

private:
  bool isOfSizes(AffineExpr expr) {
    return !shapes.getDeclared().empty() && Shapes::dependsOnlyOnSizes(expr);
  }
  void requireOrder(AffineExpr low, AffineExpr high, StringRef message);
  void requireEqual(AffineExpr lhs, AffineExpr rhs);
  void checkFactors(Operation *op);
  LogicalResult checkSlice(OffsetSizeAndStrideOpInterface op, Value whole);
  void guardOffset(OpOperand &offset, AffineExpr last);

  Shapes &shapes;
  ImplicitLocOpBuilder b;
  DenseSet<AffineExpr> knownNonNegative;
  bool hasFailed = false;
};
} // namespace

void SizeChecker::requireOrder(AffineExpr low, AffineExpr high,
                               StringRef message) {
  AffineExpr slack = high - low;
  if (!Shapes::dependsOnlyOnSizes(slack) ||
      !knownNonNegative.insert(slack).second || shapes.isNonNegative(slack))
    return;
  if (shapes.isNonNegative(-slack - 1)) {
    emitError(b.getLoc()) << message << ", whatever the sizes are";
    hasFailed = true;
    return;
  }
  SizeBuilder sizes(b, b.getLoc(), shapes);
  Value lhs = sizes.build(low), rhs = sizes.build(high);
  cf::AssertOp::create(
      b, arith::CmpIOp::create(b, arith::CmpIPredicate::sle, lhs, rhs),
      message);
}

void SizeChecker::requireEqual(AffineExpr lhs, AffineExpr rhs) {
  constexpr StringLiteral message = "the sizes of an op's tensors do not match";
  if (lhs == rhs)
    return;
  requireOrder(lhs, rhs, message);
  requireOrder(rhs, lhs, message);
}

void SizeChecker::checkShape(Value tensor) {
  b.setLoc(tensor.getLoc());
  if (isa<RankedTensorType>(tensor.getType()))
    for (AffineExpr size : shapes.getShape(tensor))
      requireOrder(shapes.constant(0), size, "a tensor has a negative size");
}

/// Requires each dimension of the op's tensors to equal the product of its
/// factors.
void SizeChecker::checkFactors(Operation *op) {
  std::optional<ShardingRule> rule = getShardingRule(op, shapes);
  if (!rule)
    return;
  SmallVector<AffineExpr> sizes = getFactorSizes(op, *rule, shapes);
  forEachTensor(op, *rule, [&](Value tensor, const ShardingRule::Dims &dims) {
    for (auto [dim, factors] : llvm::enumerate(dims)) {
      AffineExpr product = shapes.constant(1);
      for (unsigned factor : factors)
        product = product && sizes[factor] ? product * sizes[factor] : nullptr;
      if (product && !factors.empty())
        requireEqual(shapes.getSize(tensor, dim), product);
    }
  });
}

/// If `index` counts the iterations of a loop with constant bounds, returns its
/// largest value.
static std::optional<int64_t> findLastCount(Value index) {
  if (auto cast = index.getDefiningOp<arith::IndexCastOp>())
    index = cast.getIn();
  auto counter = dyn_cast<BlockArgument>(index);
  auto body = dyn_cast<func::FuncOp>(index.getParentBlock()->getParentOp());
  if (!counter || !body || !flow::isRegion(body))
    return std::nullopt;
  auto range = body.getArgAttrOfType<DenseI64ArrayAttr>(counter.getArgNumber(),
                                                        attr_names::range);
  return range && range[0] >= 0 ? std::optional(range[1] - 1) : std::nullopt;
}

/// Clamps `offset` to [0, last], so that the access is safe, and makes the
/// program fail if the offset was outside that range.
void SizeChecker::guardOffset(OpOperand &offset, AffineExpr last) {
  if (std::optional<int64_t> count = findLastCount(offset.get());
      count && shapes.isNonNegative(last - *count))
    return;
  Value clamped = arith::MinUIOp::create(
      b, offset.get(), SizeBuilder(b, b.getLoc(), shapes).build(last));
  Value empty = tensor::EmptyOp::create(b, ArrayRef<int64_t>(), b.getI1Type());
  linalg::GenericOp::create(
      b, empty.getType(), ValueRange(), empty, b.getEmptyAffineMap(),
      ArrayRef<utils::IteratorType>(), [&](OpBuilder &, Location, ValueRange) {
        Value fits = arith::CmpIOp::create(b, arith::CmpIPredicate::eq,
                                           offset.get(), clamped);
        cf::AssertOp::create(b, fits, "the offset of a slice is out of range");
        linalg::YieldOp::create(b, fits);
      });
  offset.set(clamped);
}

LogicalResult SizeChecker::checkSlice(OffsetSizeAndStrideOpInterface op,
                                      Value whole) {
  constexpr StringLiteral message = "a slice is out of range";
  if (!op.getStrides().empty())
    return emitError(op.getLoc()) << "the strides of a slice must be constants";
  AffineExpr zero = shapes.constant(0);
  for (auto [dim, offset, size, stride] : llvm::enumerate(
           op.getMixedOffsets(), op.getMixedSizes(), op.getStaticStrides())) {
    AffineExpr first = shapes.lift(offset), length = shapes.lift(size);
    AffineExpr last = shapes.getSize(whole, dim) -
                      (length == 0 ? zero : (length - 1) * stride + 1);
    // Skip a static dimension with a static offset and size, which the verifier
    // has checked. Also skip a bound that does not follow from the function's
    // sizes, which propagation reports.
    if (!Shapes::dependsOnlyOnSizes(last) ||
        (isa<Attribute>(offset) && isa<Attribute>(size) &&
         !cast<ShapedType>(whole.getType()).isDynamicDim(dim)))
      continue;
    if (stride < 1 || shapes.isNonNegative(-last - 1))
      return emitError(op.getLoc())
             << "this slice fits " << whole.getType() << " at no offset";
    bool isGuarded = op.isDynamicOffset(dim) && !isOfSizes(first);
    if (isGuarded)
      guardOffset(op->getOpOperand(op.getIndexOfDynamicOffset(dim)), last);
    requireOrder(zero, isGuarded ? zero : first, message);
    requireOrder(isGuarded ? zero : first, last, message);
  }
  return success();
}

LogicalResult SizeChecker::check(Operation *op) {
  b.setInsertionPoint(op);
  b.setLoc(op->getLoc());
  if (auto extract = dyn_cast<tensor::ExtractSliceOp>(op);
      extract && failed(checkSlice(extract, extract.getSource())))
    return failure();
  auto insert = dyn_cast<tensor::InsertSliceOp>(op);
  if (insert && failed(checkSlice(insert, insert.getDest())))
    return failure();
  auto isDynamic = [](Type type) {
    return isa<ShapedType>(type) && !cast<ShapedType>(type).hasStaticShape();
  };
  if (llvm::none_of(op->getOperandTypes(), isDynamic) &&
      llvm::none_of(op->getResultTypes(), isDynamic))
    return failure(hasFailed);

  if (failed(verifyStatedRule(op)))
    return failure();
  checkFactors(op);
  if (insert) {
    RankedTensorType source = insert.getSourceType();
    for (int64_t dim : llvm::seq(source.getRank()))
      if (source.isDynamicDim(dim))
        requireEqual(
            shapes.getSize(insert.getSource(), dim),
            shapes.lift(insert.getSizes()[source.getDynamicDimIndex(dim)]));
  }
  if (isa<compute::TopKOp, compute::ScanOp, compute::ScatterOp>(op)) {
    // The dimension that these ops work along is not a factor, so check it
    // here. Its length must agree between a top-k's two outputs, a scan's input
    // and output, and a scatter's indices and updates.
    int64_t dim = op->getAttrOfType<IntegerAttr>("dim").getInt();
    auto length = [&](unsigned operand) {
      return shapes.getSize(op->getOperand(operand), dim);
    };
    bool isTopK = isa<compute::TopKOp>(op);
    requireEqual(length(1), length(isTopK ? 2 : 0));
    if (isTopK)
      requireOrder(length(1), length(0),
                   "a top-k's k exceeds the size of its dimension");
  }
  for (Value result : op->getResults())
    checkShape(result);
  return failure(hasFailed);
}

LogicalResult dtensor::insertSizeChecks(func::FuncOp function, Shapes &shapes) {
  SizeChecker checker(function, shapes);
  auto ops = llvm::to_vector(llvm::make_pointer_range(function.front()));
  for (Value argument : function.getArguments())
    checker.checkShape(argument);
  return success(llvm::all_of(
      ops, [&](Operation *op) { return succeeded(checker.check(op)); }));
}

static LogicalResult verifyBlocksOf(Value value, PlacementsAttr placements,
                                    Shapes &shapes) {
  auto type = dyn_cast<RankedTensorType>(value.getType());
  if (!placements || !isGlobal(value.getType()) || type.hasStaticShape())
    return success();
  Layout layout = resolvePlacements(placements.getValue(), type);
  for (auto [dim, split] : llvm::enumerate(layout.dims))
    if (int64_t block = split.outer * split.unit;
        block > 1 && !shapes.getSize(value, dim).isMultipleOf(block))
      return emitError(value.getLoc())
             << getPlainType(type) << " cannot be "
             << toString(placements.getValue()) << ": dimension " << dim
             << " is not a multiple of " << block << " for all sizes";
  return success();
}

LogicalResult dtensor::verifyBlocks(func::FuncOp function, Shapes &shapes) {
  SmallVector<std::pair<Value, PlacementsAttr>> asked;
  auto add = [&](Value value, Attribute layout) {
    if (layout)
      asked.emplace_back(value, cast<LayoutAttr>(layout).getPlacements());
  };
  for (auto [index, argument] : llvm::enumerate(function.getArguments())) {
    add(argument, getLayoutAttr(argument.getType()));
    add(argument, function.getArgAttr(index, attr_names::layout));
  }
  for (Operation &op : function.front()) {
    for (Value result : op.getResults())
      add(result, getLayoutAttr(result.getType()));
    if (auto local = dyn_cast<ToLocalOp>(op))
      asked.emplace_back(local.getInput(), local.getGradientAttr());
  }
  for (auto [index, result] :
       llvm::enumerate(function.front().getTerminator()->getOperands()))
    add(result, function.getResultAttr(index, attr_names::layout));
  return success(llvm::all_of(asked, [&](auto each) {
    return succeeded(verifyBlocksOf(each.first, each.second, shapes));
  }));
}

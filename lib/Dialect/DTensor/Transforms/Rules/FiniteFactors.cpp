//===- FiniteFactors.cpp - When a factor distributes over a sum -----------===//

#include "Rules/FiniteFactors.h"

#include "Rules/Resharding.h"
#include "dtensor/Dialect/Compute/IR/Compute.h"
#include "dtensor/Dialect/DTensor/IR/Limits.h"
#include "dtensor/Dialect/DTensor/IR/ReduceType.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/TypeUtilities.h"

#include <cmath>
#include <limits>

using namespace mlir;
using namespace mlir::dtensor;
using linalg::LinalgOp;

static constexpr double infinity = std::numeric_limits<double>::infinity();
/// How far back the analysis looks from a factor, in values.
static constexpr unsigned maxDepth = 128;
/// The most by which an op may scale a term up. It leaves room for dropout's
/// rescaling and for a router's scaling factor, which is 16 in DeepSeek-V2.
static constexpr double maxGain = 64;

namespace {
/// Bounds on a float, or on the elements of a tensor, other than NaN.
struct Bounds {
  /// The range of nothing, which `include` extends.
  static Bounds empty() { return {infinity, -infinity}; }
  void include(Bounds other) {
    low = std::fmin(low, other.low);
    high = std::fmax(high, other.high);
  }
  bool isSmallFactor() const { return low >= -maxGain && high <= maxGain; }
  bool isLargeDivisor() const {
    return low >= 1 / maxGain || high <= -1 / maxGain;
  }
  bool hasZero() const { return low <= 0 && high >= 0; }

  double low = -infinity, high = infinity;
};

class BoundsAnalysis {
public:
  Bounds get(Value value);

private:
  Bounds compute(Value value);
  Bounds computeResult(LinalgOp op, OpResult result);
  Bounds computeArithmetic(Operation *op);
  bool isSumWith(Value total, Value term, unsigned additions = 3);

  DenseMap<Value, Bounds> known;
  unsigned depth = 0;
};
} // namespace

/// The range of `op`, which is monotonic in each operand, from its values at
/// the corners.
template <typename Op>
static Bounds combine(Bounds a, Bounds b, Op op) {
  Bounds result = Bounds::empty();
  for (double x : {a.low, a.high}) {
    for (double y : {b.low, b.high}) {
      double corner = op(x, y);
      if (std::isnan(corner))
        return {};
      result.include({corner, corner});
    }
  }
  return result;
}

static Bounds getConstantBounds(Attribute constant) {
  Bounds range = Bounds::empty();
  auto include = [&](const APFloat &number) {
    double value = FloatAttr::getValueAsDouble(number);
    range.include({value, value});
  };
  if (auto number = dyn_cast<FloatAttr>(constant))
    include(number.getValue());
  else if (auto numbers = dyn_cast<DenseFPElementsAttr>(constant))
    llvm::for_each(numbers, include);
  return range.low <= range.high ? range : Bounds();
}

static Value getYielded(LinalgOp op, OpResult result) {
  return op.getBlock()->getTerminator()->getOperand(result.getResultNumber());
}

/// If `value` has the elements of one other value, perhaps rearranged or in
/// another float type, returns that value.
static Value getCopied(Value value) {
  if (auto argument = dyn_cast<BlockArgument>(value)) {
    auto op = dyn_cast<LinalgOp>(argument.getOwner()->getParentOp());
    return op ? op.getMatchingOpOperand(argument)->get() : nullptr;
  }
  Operation *op = value.getDefiningOp();
  return isa<arith::ExtFOp, arith::TruncFOp, tensor::CastOp,
             tensor::CollapseShapeOp, tensor::ExpandShapeOp, FromLocalOp,
             ToLocalOp, RedistributeOp>(op)
             ? op->getOperand(0)
             : nullptr;
}

/// Follows copies of `value` back to the op that computes its elements.
static Value findOrigin(Value value) {
  while (true) {
    auto op = value.getDefiningOp<LinalgOp>();
    Value source =
        op ? getYielded(op, cast<OpResult>(value)) : getCopied(value);
    if (!source)
      return value;
    value = source;
  }
}

Bounds BoundsAnalysis::get(Value value) {
  auto type = dyn_cast<FloatType>(getElementTypeOrSelf(value));
  if (auto found = known.find(value); found != known.end())
    return found->second;
  if (!type || depth == maxDepth)
    return {};
  ++depth;
  Bounds range = compute(value);
  --depth;
  // Round the bounds as the value is rounded, so that they overflow and
  // underflow with it.
  for (double *bound : {&range.low, &range.high}) {
    APFloat rounded(*bound);
    bool isInexact = false;
    rounded.convert(type.getFloatSemantics(), APFloat::rmNearestTiesToEven,
                    &isInexact);
    *bound = FloatAttr::getValueAsDouble(rounded);
  }
  return known[value] = range;
}

Bounds BoundsAnalysis::compute(Value value) {
  if (Attribute constant; matchPattern(value, m_Constant(&constant)))
    return getConstantBounds(constant);
  if (Value source = getCopied(value))
    return get(source);
  Operation *op = value.getDefiningOp();
  if (!op)
    return {};
  if (auto structured = dyn_cast<LinalgOp>(op))
    return computeResult(structured, cast<OpResult>(value));
  if (isa<compute::TopKOp>(op))
    return get(op->getOperand(0));
  // `tensor.extract` gives zero out of bounds.
  auto scatter = dyn_cast<compute::ScatterOp>(op);
  Bounds range = isa<tensor::ExtractOp, tensor::EmptyOp>(op) ? Bounds{0, 0}
                                                             : Bounds::empty();
  if (!isa<arith::SelectOp, arith::MaximumFOp, arith::MinimumFOp,
           tensor::ConcatOp, tensor::EmptyOp, tensor::ExtractOp,
           tensor::ExtractSliceOp, tensor::InsertSliceOp>(op) &&
      (!scatter || scatter.getAccumulate()))
    return computeArithmetic(op);
  for (Value operand : op->getOperands())
    if (isa<FloatType>(getElementTypeOrSelf(operand)))
      range.include(get(operand));
  return range;
}

Bounds BoundsAnalysis::computeResult(LinalgOp op, OpResult result) {
  Value yielded = getYielded(op, result);
  OpOperand *init = op.getDpsInitOperand(result.getResultNumber());
  if (op.getMatchingIndexingMap(init).isPermutation())
    return get(yielded);

  // Of the reductions, only a sum is bounded here, by its number of terms.
  auto sum = yielded.getDefiningOp<arith::AddFOp>();
  Value accumulator = op.getMatchingBlockArgument(init);
  if (!sum || !accumulator.hasOneUse() || *accumulator.user_begin() != sum)
    return {};
  double terms = 1;
  for (auto [size, kind] :
       llvm::zip_equal(op.getStaticLoopRanges(), op.getIteratorTypesArray()))
    if (kind == utils::IteratorType::reduction)
      terms *= ShapedType::isStatic(size)
                   ? static_cast<double>(size)
                   : static_cast<double>(limits::elements);
  Bounds term = get(sum.getLhs() == accumulator ? sum.getRhs() : sum.getLhs());
  term = {std::fmin(term.low * terms, 0), std::fmax(term.high * terms, 0)};
  return combine(get(accumulator), term, std::plus());
}

/// Whether `total` adds `term` to values that are not negative, as the
/// denominator of a softmax does. This looks through at most so many
/// `additions`.
bool BoundsAnalysis::isSumWith(Value total, Value term, unsigned additions) {
  auto sum = findOrigin(total).getDefiningOp<arith::AddFOp>();
  auto addsTerm = [&](Value part, Value rest) {
    return get(rest).low >= 0 && (findOrigin(part) == findOrigin(term) ||
                                  isSumWith(part, term, additions - 1));
  };
  return sum && additions > 0 &&
         (addsTerm(sum.getLhs(), sum.getRhs()) ||
          addsTerm(sum.getRhs(), sum.getLhs()));
}

Bounds BoundsAnalysis::computeArithmetic(Operation *op) {
  if (isa<math::ExpOp>(op))
    return {0, infinity};
  if (isa<math::TanhOp, math::SinOp, math::CosOp, math::ErfOp>(op))
    return {-1, 1};
  if (isa<arith::SIToFPOp, arith::UIToFPOp>(op)) {
    Value integer = op->getOperand(0);
    // A one-hot mask is a boolean that was converted to a wider integer.
    if (auto extend = findOrigin(integer).getDefiningOp<arith::ExtUIOp>();
        extend && getElementTypeOrSelf(extend.getIn()).isInteger(1))
      return {0, 1};
    double most = std::ldexp(
        1, static_cast<int>(
               getElementTypeOrSelf(integer).getIntOrFloatBitWidth()));
    // A mean divides by a size. If that is zero, so is each rank's term.
    auto cast = integer.getDefiningOp<arith::IndexCastOp>();
    if (cast && !isa<LinalgOp>(cast.getIn().getParentBlock()->getParentOp()))
      return {1, most};
    return {isa<arith::SIToFPOp>(op) ? -most : 0, most};
  }
  if (isa<arith::NegFOp>(op))
    return combine(Bounds{0, 0}, get(op->getOperand(0)), std::minus());
  if (!isa<arith::AddFOp, arith::SubFOp, arith::MulFOp, arith::DivFOp>(op))
    return {};
  Bounds a = get(op->getOperand(0)), b = get(op->getOperand(1));
  if (isa<arith::AddFOp>(op))
    return combine(a, b, std::plus());
  if (isa<arith::SubFOp>(op))
    return combine(a, b, std::minus());
  if (isa<arith::MulFOp>(op))
    return combine(a, b, std::multiplies());
  if (a.low >= 0 && isSumWith(op->getOperand(1), op->getOperand(0)))
    return {0, 1};
  return b.hasZero() ? Bounds() : combine(a, b, std::divides());
}

bool dtensor::mayChangeInfinities(Operation *operation,
                                  const ShardingRule &rule,
                                  const OpSharding &sharding,
                                  bool trustsFactors) {
  auto op = dyn_cast<LinalgOp>(operation);
  if (!op)
    return false;
  DenseSet<Value> terms;
  for (auto [operand, type] :
       llvm::zip_equal(rule.operands, sharding.operands)) {
    Operation *reader = operand.use->getOwner();
    if (operand.isRead && hasPendingSum(type))
      terms.insert(reader == op
                       ? Value(op.getMatchingBlockArgument(operand.use))
                       : reader->getResult(0));
  }
  if (terms.empty())
    return false;

  BoundsAnalysis ranges;
  auto isTerm = [&](Value value) { return terms.contains(value); };
  auto isUnsafe = [&](Operation *inner) {
    ValueRange operands = inner->getOperands();
    Type type = operands.front().getType();
    if (type.isF16() && !isa<arith::NegFOp, linalg::YieldOp>(inner) &&
        !mayRoundTerms(op, type))
      return true;
    if (trustsFactors)
      return false;
    if (isa<arith::MulFOp>(inner))
      return !ranges.get(operands[isTerm(operands[0]) ? 1 : 0]).isSmallFactor();
    return isa<arith::DivFOp>(inner) &&
           !ranges.get(operands[1]).isLargeDivisor();
  };
  auto check = [&](Operation *inner) {
    if (llvm::none_of(inner->getOperands(), isTerm))
      return WalkResult::advance();
    terms.insert_range(inner->getResults());
    return isUnsafe(inner) ? WalkResult::interrupt() : WalkResult::advance();
  };
  return op.getBlock()->walk(check).wasInterrupted();
}

DenseSet<Operation *> dtensor::findGradientOps(func::FuncOp function,
                                               JointSignature signature) {
  DenseSet<Operation *> found;
  auto isGradient = [&](Value input) {
    return found.contains(input.getDefiningOp()) ||
           llvm::is_contained(signature.getTangents(function), input);
  };
  for (Operation &op : function.front())
    if (llvm::any_of(getInputs(&op), isGradient))
      found.insert(&op);
  return found;
}

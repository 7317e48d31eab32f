//===- LinalgRule.cpp - The sharding rule of a structured op --------------===//
//
// Derives the sharding rule of any linalg op. Its loops are the factors, and
// its indexing maps say which tensors have which. For example:
//
//   maps (i, j) -> (i, j), (i, j) -> (i)    rule [i, j] -> [i]
//   body out = maximumf(out, in)            j is combined by max
//
// The body gives the rest: each result's combiner, the tensors that it gathers
// from with `tensor.extract`, and the operands in which the op is linear.
//
//===----------------------------------------------------------------------===//

#include "Rules/Rules.h"

#include "dtensor/Dialect/DTensor/IR/ReduceType.h"
#include "dtensor/Dialect/Utils/Generics.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/TypeUtilities.h"
#include "mlir/Transforms/RegionUtils.h"

using namespace mlir;
using namespace mlir::dtensor;
using linalg::LinalgOp;

/// The kind of reduction that the binary `op` performs, such as Sum for an
/// addition.
static std::optional<Reduction> getCombinerKind(Operation *op) {
  if (op->getNumResults() != 1 || !op->getResult(0).getType().isIntOrFloat())
    return std::nullopt;
  if (op->getResult(0).getType().isInteger(1)) {
    if (isa<arith::OrIOp, arith::MaxUIOp>(op))
      return Reduction::Max;
    if (isa<arith::AndIOp, arith::MinUIOp>(op))
      return Reduction::Min;
    return std::nullopt;
  }
  if (isa<arith::AddFOp, arith::AddIOp>(op))
    return Reduction::Sum;
  if (isa<arith::MulFOp, arith::MulIOp>(op))
    return Reduction::Product;
  if (isa<arith::MaximumFOp, arith::MaxSIOp>(op))
    return Reduction::Max;
  if (isa<arith::MinimumFOp, arith::MinSIOp>(op))
    return Reduction::Min;
  return std::nullopt;
}

/// The reduction that computes `result`, if the body yields
/// `combine(accumulator, x)` for it and uses the accumulator for nothing else.
static std::optional<Reduction> getCombiner(LinalgOp op, unsigned result) {
  Value yielded = op.getBlock()->getTerminator()->getOperand(result);
  Value accumulator = op.getRegionOutputArgs()[result];
  Operation *combiner = yielded.getDefiningOp();
  if (!yielded.hasOneUse() || !accumulator.hasOneUse() ||
      *accumulator.user_begin() != combiner)
    return std::nullopt;
  return getCombinerKind(combiner);
}

//===----------------------------------------------------------------------===//
// Linearity
//===----------------------------------------------------------------------===//

static bool hasFlag(arith::TruncFOp op, arith::FastMathFlags flag) {
  return arith::bitEnumContainsAll(
      op.getFastmath().value_or(arith::FastMathFlags::none), flag);
}

/// Whether the truncation `op` may be applied to each term of a reduction and
/// not to the total. That is not always safe, since terms that are rounded or
/// that overflow no longer cancel exactly. See ReduceType.h.
static bool appliesToTerms(arith::TruncFOp op, Reduction kind) {
  if (kind == Reduction::Max || kind == Reduction::Min ||
      hasFlag(op, arith::FastMathFlags::reassoc))
    return true;
  return kind != Reduction::Product &&
         hasFlag(op, arith::FastMathFlags::contract) &&
         mayRoundTerms(op, op.getType());
}

/// The `arith.truncf` that computes the op's first result, or null.
static arith::TruncFOp getFinalRounding(LinalgOp op) {
  Value yielded = op.getBlock()->getTerminator()->getOperand(0);
  return yielded.getDefiningOp<arith::TruncFOp>();
}

namespace {
/// Decides whether a linalg op is linear in some operands, for one kind of
/// reduction. It marks those operands' elements as terms and walks the body:
/// each op that takes a term must commute with the reduction, and its result is
/// then a term too. In the end, all yielded values must be valid terms.
class TermTracker {
public:
  TermTracker(LinalgOp op, Reduction kind,
              function_ref<bool(arith::TruncFOp)> isIgnored = {})
      : op(op), kind(kind), isIgnored(isIgnored) {}

  bool isLinearIn(ArrayRef<OpOperand *> uses) {
    for (OpOperand *use : uses) {
      if (use->getOwner() == op)
        terms.insert(op.getMatchingBlockArgument(use));
      else
        gathers.insert(use->getOwner());
    }
    Operation *yield = op.getBlock()->getTerminator();
    WalkResult walk = op.getBlock()->walk([&](Operation *inner) {
      if (inner == yield || (!gathers.contains(inner) &&
                             llvm::none_of(inner->getOperands(), isTerm())))
        return WalkResult::advance();
      if (!commutesWith(inner))
        return WalkResult::interrupt();
      terms.insert(inner->getResult(0));
      return WalkResult::advance();
    });
    return !walk.wasInterrupted() && canBeTerms(yield->getOperands());
  }

private:
  std::function<bool(Value)> isTerm() const {
    return [this](Value value) { return terms.contains(value); };
  }

  /// Whether each of `values` is valid as a rank's term. A value that is the
  /// same on all ranks is valid only if reducing its copies gives it back: any
  /// value for a max, but only zero for a sum.
  bool canBeTerms(ValueRange values) {
    return isIdempotent(kind) || llvm::all_of(values, [&](Value value) {
             return terms.contains(value) || isIdentity(value);
           });
  }

  bool isIdentity(Value value) {
    auto argument = dyn_cast<BlockArgument>(value);
    if (argument && argument.getOwner() == op.getBlock())
      value = op.getMatchingOpOperand(argument)->get();
    TypedAttr constant;
    return matchPattern(value, m_Constant(&constant)) &&
           constant == getIdentity(kind, constant.getType());
  }

  bool commutesWith(Operation *inner) {
    ValueRange operands = inner->getOperands();
    if (gathers.contains(inner))
      return llvm::none_of(operands, isTerm());
    if (isa<arith::SelectOp>(inner))
      return !terms.contains(operands[0]) && canBeTerms(operands.drop_front());
    if (isa<arith::ExtFOp>(inner))
      return true;
    if (auto narrow = dyn_cast<arith::TruncFOp>(inner))
      return (isIgnored && isIgnored(narrow)) || appliesToTerms(narrow, kind);
    std::optional<Reduction> combines = getCombinerKind(inner);
    if (kind != Reduction::Sum && kind != Reduction::Avg)
      return combines == kind && canBeTerms(operands);
    if (inner->getNumResults() != 1 ||
        inner->getResult(0).getType().isInteger(1))
      return false;
    if (combines == Reduction::Sum ||
        isa<arith::SubFOp, arith::SubIOp, arith::NegFOp>(inner))
      return canBeTerms(operands);
    if (combines == Reduction::Product)
      return llvm::count_if(operands, isTerm()) == 1;
    return isa<arith::DivFOp>(inner) && !terms.contains(operands[1]);
  }

  LinalgOp op;
  Reduction kind;
  function_ref<bool(arith::TruncFOp)> isIgnored;
  DenseSet<Value> terms;
  DenseSet<Operation *> gathers;
};
} // namespace

bool dtensor::isLinearBeforeRounding(Operation *operation,
                                     ArrayRef<OpOperand *> uses) {
  auto op = cast<LinalgOp>(operation);
  arith::TruncFOp rounding = getFinalRounding(op);
  if (rounding && !hasFlag(rounding, arith::FastMathFlags::contract))
    return false;
  auto isFinal = [&](arith::TruncFOp each) { return each == rounding; };
  return TermTracker(op, Reduction::Sum, isFinal).isLinearIn(uses);
}

bool dtensor::isLinearWithoutRounding(Operation *op,
                                      ArrayRef<OpOperand *> uses) {
  auto keepsRange = [](arith::TruncFOp each) {
    return isa<BFloat16Type, Float32Type>(each.getType());
  };
  return TermTracker(cast<LinalgOp>(op), Reduction::Sum, keepsRange)
      .isLinearIn(uses);
}

bool dtensor::roundsTerms(OpOperand &use) {
  auto op = dyn_cast<LinalgOp>(use.getOwner());
  arith::TruncFOp rounding =
      op && op->getNumResults() == 1 ? getFinalRounding(op) : nullptr;
  if (!rounding || !op.isDpsInput(&use) ||
      rounding.getIn().getType() != getElementTypeOrSelf(use.get()))
    return false;
  return TermTracker(op, Reduction::Sum).isLinearIn(&use) ||
         TermTracker(op, Reduction::Sum).isLinearIn(op.getDpsInputOperands());
}

//===----------------------------------------------------------------------===//
// Factors
//===----------------------------------------------------------------------===//

/// Returns the factors of an operand with the indexing map `map`. A loop that
/// the map uses twice, or inside arithmetic, is marked as not splittable.
static ShardingRule::Dims mapLoops(AffineMap map, ShardingRule &rule) {
  ShardingRule::Dims dims(map.getNumResults());
  for (auto [factors, expr] : llvm::zip_equal(dims, map.getResults())) {
    auto loop = dyn_cast<AffineDimExpr>(expr);
    if (loop && llvm::count(map.getResults(), expr) == 1) {
      factors.push_back(loop.getPosition());
      continue;
    }
    expr.walk([&](AffineExpr part) {
      if (auto used = dyn_cast<AffineDimExpr>(part))
        rule.factors[used.getPosition()].canSplit = false;
    });
  }
  return dims;
}

/// Whether `loop` ranges over exactly the indices of dimension `dim` of
/// `tensor`.
static bool runsOver(linalg::IndexOp loop, Value tensor, int64_t dim,
                     Shapes &shapes) {
  auto [operand, operandDim] =
      getIndexedDim(loop->getParentOfType<LinalgOp>(), loop.getDim());
  return cast<ShapedType>(operand.getType()).getDimSize(operandDim) ==
             cast<ShapedType>(tensor.getType()).getDimSize(dim) &&
         shapes.areEqual(shapes.getSize(operand, operandDim),
                         shapes.getSize(tensor, dim));
}

/// Returns the factors of the tensor that `extract` reads. A dimension that is
/// indexed directly by a loop shares that loop's factor. A dimension with a
/// computed index, as in an embedding lookup, gets a new factor. That can be
/// split only if `givesElement`, meaning that the element read is the op's
/// result: the rank that holds the element then yields it, the others yield
/// zero, and the result is a partial sum.
static ShardingRule::Dims mapGather(tensor::ExtractOp extract,
                                    bool givesElement, ShardingRule &rule,
                                    Shapes &shapes) {
  ShardingRule::Dims dims;
  for (auto [dim, index, size] : llvm::enumerate(
           extract.getIndices(), extract.getTensor().getType().getShape())) {
    auto loop = index.getDefiningOp<linalg::IndexOp>();
    SmallVector<unsigned, 2> factors;
    if (loop && runsOver(loop, extract.getTensor(), dim, shapes))
      factors.push_back(loop.getDim());
    if (factors.empty() || llvm::is_contained(dims, factors))
      factors = {rule.addFactor(size, givesElement)};
    dims.push_back(factors);
  }
  return dims;
}

std::optional<ShardingRule> dtensor::deriveLinalgRule(Operation *operation,
                                                      Shapes &shapes) {
  auto op = dyn_cast<LinalgOp>(operation);
  if (!op || !op.hasPureTensorSemantics())
    return std::nullopt;

  ShardingRule rule;
  rule.addFactors(op.getStaticLoopRanges());
  for (OpOperand &use : op->getOpOperands()) {
    if (!isa<TensorType>(use.get().getType()))
      continue;
    ShardingRule::Operand operand = {
        &use, mapLoops(op.getMatchingIndexingMap(&use), rule)};
    if (op.isDpsInit(&use)) {
      operand.tiedResult = rule.results.size();
      // Elements that the loops never write keep the destination's values, so
      // the destination counts as read.
      operand.isRead = op.payloadUsesValueFromOperand(&use) ||
                       !op.getMatchingIndexingMap(&use).isPermutation();
      bool coversResult =
          op.getMatchingIndexingMap(&use).isProjectedPermutation(true);
      rule.results.push_back(
          {operand.dims,
           coversResult ? getCombiner(op, rule.results.size()) : std::nullopt});
    }
    rule.operands.push_back(operand);
  }

  bool onlyGathers = true;
  bool writesEachOnce =
      op->getNumResults() == 1 && !rule.operands.back().isRead;
  Value yielded = op.getBlock()->getTerminator()->getOperand(0);
  visitUsedValuesDefinedAbove(op->getRegions(), [&](OpOperand *use) {
    if (!isa<TensorType>(use->get().getType()))
      return;
    auto extract = dyn_cast<tensor::ExtractOp>(use->getOwner());
    onlyGathers &= extract && extract->getParentOfType<LinalgOp>() == op;
    if (!extract)
      return;
    bool givesElement =
        writesEachOnce && extract.getResult() == yielded && yielded.hasOneUse();
    rule.operands.push_back(
        {use, mapGather(extract, givesElement, rule, shapes)});
    if (givesElement)
      rule.results.front().combiner = Reduction::Sum;
  });
  if (!onlyGathers)
    return std::nullopt;

  auto uses = llvm::map_to_vector(
      rule.operands, [](const auto &operand) { return operand.use; });
  rule.isLinear = [op, uses](Reduction kind, const llvm::SmallBitVector &in) {
    SmallVector<OpOperand *> termUses;
    for (int index : in.set_bits())
      termUses.push_back(uses[index]);
    return TermTracker(op, kind).isLinearIn(termUses);
  };
  return rule;
}

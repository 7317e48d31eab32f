//===- WidenSums.cpp - Rounding a sum of reductions once ------------------===//

#include "Optimize/WidenSums.h"

#include "Rules/Resharding.h"
#include "Rules/Rules.h"
#include "dtensor/Dialect/Utils/Elementwise.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace mlir::dtensor;
using linalg::LinalgOp;

namespace {
/// A value that is a linear function of some reductions' results, if rounding
/// is ignored.
struct Sum {
  /// The element type in which those reductions are done.
  Type wide;
  /// The fewest elements that must be reduced to compute the value.
  double elements = 0;
  /// Whether that minimum comes from reducing this value and not its operands.
  bool isBestPlace = false;
  /// The operands of the defining op that are Sums themselves.
  SmallVector<OpOperand *> terms = {};
};
} // namespace

static double countElements(Value tensor, Shapes &shapes) {
  double elements = 1;
  for (int64_t size : shapes.getTypicalShape(tensor))
    elements *= static_cast<double>(size);
  return elements;
}

static bool isView(Operation *op) {
  return isa<tensor::CollapseShapeOp, tensor::ExpandShapeOp,
             tensor::ExtractSliceOp>(op);
}

/// The scalar through which a linalg op's body reads the tensor `use`: a block
/// argument, or the result of a `tensor.extract`.
static Value getElement(OpOperand *use) {
  if (auto op = dyn_cast<LinalgOp>(use->getOwner()))
    return op.getMatchingBlockArgument(use);
  return use->getOwner()->getResult(0);
}

static OpOperand &getYielded(LinalgOp op) {
  return op.getBlock()->getTerminator()->getOpOperand(0);
}

/// Whether two float types overflow at the same power of two.
static bool haveSameRange(Type a, Type b) {
  return APFloat::semanticsMaxExponent(
             cast<FloatType>(a).getFloatSemantics()) ==
         APFloat::semanticsMaxExponent(cast<FloatType>(b).getFloatSemantics());
}

/// Whether `op` can take the terms of `sum` and return its result unrounded. It
/// must only copy them, or already compute on them in the wide type. In that
/// case the rounding that is skipped must be one that cannot overflow.
static bool canWiden(linalg::GenericOp op, const Sum &sum) {
  OpOperand &yielded = getYielded(op);
  bool isCopy = false;
  for (OpOperand *term : sum.terms) {
    Value element = getElement(term);
    if (term == op.getDpsInitOperand(0))
      return false;
    if (element.getType() == sum.wide)
      continue;
    // A library matmul takes two bf16 or f16 operands or two f32 ones, but not
    // one of each.
    if (op.getNumReductionLoops() > 0 && op.getNumDpsInputs() > 1)
      return false;
    for (OpOperand &use : element.getUses()) {
      auto extend = dyn_cast<arith::ExtFOp>(use.getOwner());
      isCopy |= &use == &yielded;
      if (&use != &yielded && !(extend && extend.getType() == sum.wide &&
                                haveSameRange(element.getType(), sum.wide)))
        return false;
    }
  }
  if (yielded.get().getType() == sum.wide)
    return true;
  auto rounding = yielded.get().getDefiningOp<arith::TruncFOp>();
  return op.getDpsInits()[0].getDefiningOp<tensor::EmptyOp>() &&
         !op.payloadUsesValueFromOperand(op.getDpsInitOperand(0)) &&
         (isCopy || (rounding && rounding.getIn().getType() == sum.wide));
}

static std::optional<Sum>
findSum(Operation *op, const DenseMap<Value, Sum> &sums, Shapes &shapes) {
  auto generic = dyn_cast<linalg::GenericOp>(op);
  if (op->getNumResults() != 1 || isPinned(op) || !(generic || isView(op)))
    return std::nullopt;
  Sum sum;
  op->walk([&](Operation *nested) {
    for (OpOperand &use : nested->getOpOperands())
      if (sums.contains(use.get()))
        sum.terms.push_back(&use);
  });
  std::optional<ShardingRule> rule =
      sum.terms.empty() ? std::nullopt : getShardingRule(op, shapes);
  if (!rule)
    return std::nullopt;
  sum.wide = sums.at(sum.terms.front()->get()).wide;
  for (OpOperand *term : sum.terms) {
    const Sum &source = sums.at(term->get());
    if (source.wide != sum.wide)
      return std::nullopt;
    sum.elements += source.elements;
  }

  // A value that is added to the terms, such as a bias or a residual, can be
  // made partial too. So also try with all operands as terms.
  SmallVector<OpOperand *> all, withDestination = sum.terms;
  for (const ShardingRule::Operand &operand : rule->operands) {
    if (operand.isRead)
      all.push_back(operand.use);
    if (operand.isRead && operand.tiedResult)
      withDestination.push_back(operand.use);
  }
  if (generic && !(canWiden(generic, sum) &&
                   (isLinearBeforeRounding(op, withDestination) ||
                    isLinearBeforeRounding(op, all))))
    return std::nullopt;
  double own = countElements(op->getResult(0), shapes);
  sum.isBestPlace = own < sum.elements;
  sum.elements = std::min(sum.elements, own);
  return sum;
}

/// Changes `op` to take the terms of `sum` and return its result in the wide
/// type.
static void widen(Operation *op, const Sum &sum, Shapes &shapes) {
  Value result = op->getResult(0);
  auto type = cast<RankedTensorType>(result.getType());
  auto wideType =
      RankedTensorType::get(type.getShape(), sum.wide, type.getEncoding());
  auto generic = dyn_cast<linalg::GenericOp>(op);
  if (!generic) {
    result.setType(wideType);
    return;
  }
  for (OpOperand *term : sum.terms) {
    Value element = getElement(term);
    if (element.getType() == sum.wide)
      continue;
    element.setType(sum.wide);
    for (Operation *user : llvm::to_vector(element.getUsers())) {
      if (!isa<arith::ExtFOp>(user))
        continue;
      user->getResult(0).replaceAllUsesWith(element);
      shapes.erase(user);
    }
  }
  if (type == wideType)
    return;
  OpOperand &yielded = getYielded(generic);
  if (auto rounding = yielded.get().getDefiningOp<arith::TruncFOp>()) {
    yielded.set(rounding.getIn());
    if (rounding->use_empty())
      shapes.erase(rounding);
  }
  OpBuilder builder(op);
  generic.setDpsInitOperand(
      0, shapes.buildEmpty(builder, op->getLoc(), result, wideType));
  generic.getRegionOutputArgs()[0].setType(sum.wide);
  result.setType(wideType);
}

/// Rounds `wide` to a tensor of `type`, and makes its users read that.
static void roundForUsers(Value wide, RankedTensorType type, Shapes &shapes) {
  ImplicitLocOpBuilder b(wide.getLoc(), wide.getContext());
  b.setInsertionPointAfterValue(wide);
  Value empty = shapes.buildEmpty(b, b.getLoc(), wide, type);
  linalg::GenericOp rounded = buildElementwise(
      b, wide, empty, [&](ImplicitLocOpBuilder &body, ValueRange elements) {
        return arith::TruncFOp::create(body, type.getElementType(),
                                       elements[0]);
      });
  wide.replaceAllUsesExcept(rounded.getResult(0), rounded);
}

void dtensor::widenSums(Block &body, Shapes &shapes) {
  DenseMap<Value, Sum> sums;
  SmallVector<std::pair<Operation *, Sum>> candidates;
  for (Operation &op : body) {
    std::optional<Sum> sum;
    if (auto redistribute = dyn_cast<RedistributeOp>(op)) {
      Type element = redistribute.getType().getElementType();
      if (isReduction(redistribute) && isa<FloatType>(element) &&
          hasPendingSum(redistribute.getInput().getType()))
        sum = {element, countElements(redistribute, shapes)};
    } else {
      sum = findSum(&op, sums, shapes);
      if (sum)
        candidates.emplace_back(&op, *sum);
    }
    if (sum && op.getResult(0).hasOneUse())
      sums[op.getResult(0)] = *sum;
  }

  DenseSet<Value> wantedWide;
  for (auto &[op, sum] : llvm::reverse(candidates)) {
    Value result = op->getResult(0);
    if (!sum.isBestPlace && !wantedWide.contains(result))
      continue;
    for (OpOperand *term : sum.terms)
      wantedWide.insert(term->get());
    auto type = cast<RankedTensorType>(result.getType());
    widen(op, sum, shapes);
    if (result.getType() != type && !wantedWide.contains(result))
      roundForUsers(result, type, shapes);
  }
}

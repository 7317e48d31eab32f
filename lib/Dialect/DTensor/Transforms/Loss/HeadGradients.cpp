//===- HeadGradients.cpp - A backward that needs no saved logits ----------===//

#include "Loss/HeadGradients.h"

#include "Autodiff/Recomputation.h"
#include "Rules/Rules.h"
#include "dtensor/Dialect/Utils/Elementwise.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/TypeUtilities.h"
#include "mlir/Transforms/RegionUtils.h"

using namespace mlir;
using namespace mlir::dtensor;

Value dtensor::buildFilledLike(OpBuilder &builder, Value like, double value,
                               Shapes &shapes) {
  Location loc = like.getLoc();
  Value scalar = arith::ConstantOp::create(
      builder, loc, builder.getFloatAttr(getElementTypeOrSelf(like), value));
  Value empty = shapes.buildEmpty(builder, loc, like, like.getType());
  return linalg::FillOp::create(builder, loc, scalar, empty).result();
}

void dtensor::cloneWideInputs(ArrayRef<OpOperand *> uses, const Head &head) {
  SetVector<Operation *> needed;
  auto need = [&](Value value) {
    if (head.isWide(value) && head.ops.contains(value.getDefiningOp()))
      needed.insert(value.getDefiningOp());
  };
  for (OpOperand *use : uses)
    need(use->get());
  for (size_t next = 0; next < needed.size(); ++next)
    llvm::for_each(getInputs(needed[next]), need);
  IRMapping clones;
  for (Operation &op : *head.ops.front()->getBlock())
    if (needed.contains(&op))
      OpBuilder(&op).clone(op, clones);
  for (OpOperand *use : uses)
    use->set(clones.lookupOrDefault(use->get()));
}

/// `sources` and all the values in `body` that are computed from them.
static DenseSet<Value> findDependent(Block &body, ValueRange sources) {
  DenseSet<Value> dependent(llvm::from_range, sources);
  for (Operation &op : body)
    if (llvm::any_of(getInputs(&op),
                     [&](Value input) { return dependent.contains(input); }))
      dependent.insert_range(op.getResults());
  return dependent;
}

/// Whether scaling the inputs of `op` that are in `scaled` scales its results.
/// That does not hold in f16, where small gradients vanish without the caller's
/// loss scale.
static bool commutesWithScaling(Operation *op, const DenseSet<Value> &scaled,
                                Shapes &shapes) {
  if (!llvm::all_of(op->getResultTypes(), [](Type type) {
        return isa<BFloat16Type, Float32Type, Float64Type>(
            getElementTypeOrSelf(type));
      }))
    return false;
  if (isa<RedistributeOp>(op))
    return true;
  std::optional<ShardingRule> rule = getShardingRule(op, shapes);
  if (!rule || !rule->isLinear)
    return false;
  llvm::SmallBitVector terms;
  SmallVector<OpOperand *> uses;
  for (const ShardingRule::Operand &operand : rule->operands) {
    Value value = operand.use->get();
    terms.push_back(operand.isRead &&
                    (scaled.contains(value) || isZeroFill(value)));
    if (terms.back())
      uses.push_back(operand.use);
  }
  return isa<linalg::LinalgOp>(op) ? isLinearWithoutRounding(op, uses)
                                   : rule->isLinear(Reduction::Sum, terms);
}

namespace {
/// The part of a backward that is proportional to the scalar `factor`.
struct ScaledOps {
  Value factor;
  /// Last op first.
  SmallVector<Operation *> ops;
};
} // namespace

/// Finds a scalar through which all gradients reach `head`. It takes the
/// earliest, which is usually the caller's 1, so that scaling by it is exact.
static ScaledOps findScaledOps(Block &body, const Head &head,
                               const DenseSet<Value> &gradients,
                               Shapes &shapes) {
  DenseSet<Value> afterLogits =
      findDependent(body, head.ops.front()->getResults());
  size_t remaining = llvm::count_if(head.ops, [&](Operation *op) {
    return gradients.contains(op->getResult(0));
  });
  auto isScalar = [](Value value) {
    auto type = dyn_cast<RankedTensorType>(value.getType());
    return type && type.getRank() == 0;
  };
  ScaledOps found;
  SmallVector<Operation *> ops;
  DenseSet<Value> needed;
  for (Operation &op : llvm::reverse(body.without_terminator())) {
    bool isOfHead =
        head.ops.contains(&op) && gradients.contains(op.getResult(0));
    bool isNeeded = false;
    for (Value result : op.getResults())
      isNeeded |= needed.erase(result);
    if (!isOfHead && !isNeeded)
      continue;
    if (!commutesWithScaling(&op, gradients, shapes))
      break;
    remaining -= isOfHead;
    ops.push_back(&op);
    for (Value input : getInputs(&op)) {
      if (gradients.contains(input))
        needed.insert(input);
      else if (isScalar(input) && afterLogits.contains(input))
        return found; // The loss is not known before the last chunk.
    }
    if (remaining == 0 && needed.size() == 1)
      if (Value only = *needed.begin();
          isScalar(only) && !getLayout(only.getType()).isPartial())
        found = {only, ops};
  }
  return found;
}

/// Multiplies `value` by `factor`, but keeps a 0 even if `factor` is not
/// finite. The gradients of ignored labels are 0 whatever the loss is divided
/// by.
///
/// Such a factor is replaced by two huge ones, which make any other value
/// overflow. Unlike a test of `value`, that is still linear in it.
static Value scaleUnlessZero(ImplicitLocOpBuilder &b, Value value,
                             Value factor) {
  auto type = cast<FloatType>(value.getType());
  auto constant = [&](const APFloat &number) {
    return arith::ConstantOp::create(b, b.getFloatAttr(type, number));
  };
  Value huge = constant(APFloat::getLargest(type.getFloatSemantics()));
  Value one = constant(APFloat::getOne(type.getFloatSemantics()));
  Value isFinite =
      arith::CmpFOp::create(b, arith::CmpFPredicate::ORD,
                            arith::SubFOp::create(b, factor, factor), one);
  for (Value usual : {factor, one})
    value = arith::MulFOp::create(
        b, value, arith::SelectOp::create(b, isFinite, usual, huge));
  return value;
}

/// Builds `factor * tensor` in the layout of `tensor`, with one rounding.
static linalg::GenericOp buildScaled(ImplicitLocOpBuilder &b, Value factor,
                                     Value tensor, Shapes &shapes) {
  Type element = getElementTypeOrSelf(tensor);
  Type wide = element.isF64() ? element : b.getF32Type();
  auto convert = [](ImplicitLocOpBuilder &body, Value value, Type type) {
    if (value.getType() == type)
      return value;
    if (value.getType().getIntOrFloatBitWidth() < type.getIntOrFloatBitWidth())
      return arith::ExtFOp::create(body, type, value).getResult();
    auto rounding = arith::TruncFOp::create(body, type, value);
    rounding.setFastmath(arith::FastMathFlags::contract);
    return rounding.getResult();
  };
  linalg::GenericOp scaled = buildElementwise(
      b, {tensor, factor},
      shapes.buildEmpty(b, b.getLoc(), tensor, tensor.getType()),
      [&](ImplicitLocOpBuilder &body, ValueRange elements) {
        Value lhs = convert(body, elements[0], wide);
        Value rhs = convert(body, elements[1], wide);
        return convert(body, scaleUnlessZero(body, lhs, rhs), element);
      });
  SmallVector<AffineMap> maps = scaled.getIndexingMapsArray();
  maps[1] = maps[1].getSubMap({});
  scaled.setIndexingMapsAttr(b.getAffineMapArrayAttr(maps));
  return scaled;
}

static void computeGradientsEarly(const ScaledOps &scaled, const Head &head,
                                  Shapes &shapes) {
  ImplicitLocOpBuilder b(scaled.factor.getLoc(), scaled.ops.back());
  IRMapping early;
  early.map(scaled.factor, buildFilledLike(b, scaled.factor, 1, shapes));
  SmallVector<std::pair<Value, Value>> replacements;
  for (Operation *op : llvm::reverse(scaled.ops)) {
    b.setInsertionPoint(op);
    b.setLoc(op->getLoc());
    b.clone(*op, early);
    for (Value result : op->getResults()) {
      if (!head.ops.contains(op) || head.isWide(result))
        continue;
      linalg::GenericOp product =
          buildScaled(b, scaled.factor, early.lookup(result), shapes);
      product->setAttr(savesInputAttrName, b.getUnitAttr());
      replacements.emplace_back(result, product.getResult(0));
    }
  }
  for (auto [result, product] : replacements)
    result.replaceAllUsesWith(product);
}

static void recomputeLogits(func::FuncOp joint, JointSignature signature,
                            const Head &head) {
  Block &body = joint.front();
  DenseSet<Operation *> forward;
  for (Value output :
       body.getTerminator()->getOperands().take_front(signature.numOutputs))
    forward.insert(output.getDefiningOp());
  for (Operation &op : llvm::reverse(body))
    if (forward.contains(&op))
      for (Value input : getInputs(&op))
        forward.insert(input.getDefiningOp());
  SmallVector<OpOperand *> uses;
  for (Operation *op : head.ops)
    if (!forward.contains(op))
      op->walk([&](Operation *inner) {
        for (OpOperand &use : inner->getOpOperands())
          if (forward.contains(use.get().getDefiningOp()))
            uses.push_back(&use);
      });
  cloneWideInputs(uses, head);
}

void dtensor::avoidSavingLogits(func::FuncOp joint, JointSignature signature,
                                const Head &head, Shapes &shapes) {
  DenseSet<Value> gradients =
      findDependent(joint.front(), signature.getTangents(joint));
  if (ScaledOps scaled = findScaledOps(joint.front(), head, gradients, shapes);
      scaled.factor)
    computeGradientsEarly(scaled, head, shapes);
  else
    recomputeLogits(joint, signature, head);
}

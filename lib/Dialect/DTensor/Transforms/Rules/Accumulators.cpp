//===- Accumulators.cpp - Summing bf16 and f16 in f32 ---------------------===//

#include "Rules/Accumulators.h"

#include "dtensor/Dialect/Compute/IR/Compute.h"
#include "dtensor/Dialect/Utils/Elementwise.h"
#include "mlir/Dialect/Linalg/Transforms/Transforms.h"
#include "mlir/Dialect/Tensor/Utils/Utils.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace mlir::dtensor;
using linalg::LinalgOp;

static bool isNarrowTensor(Value value) {
  return isa<RankedTensorType>(value.getType()) &&
         isa<Float16Type, BFloat16Type>(getElementTypeOrSelf(value));
}

/// An empty tensor with the shape and the layout of `like`.
static Value buildEmpty(ImplicitLocOpBuilder &b, Value like, Type element) {
  auto type = cast<RankedTensorType>(like.getType());
  return tensor::EmptyOp::create(
      b, RankedTensorType::get(type.getShape(), element, type.getEncoding()),
      tensor::createDynamicDimValues(b, b.getLoc(), like));
}

static Value extend(ImplicitLocOpBuilder &b, Value scalar) {
  return b.createOrFold<arith::ExtFOp>(b.getF32Type(), scalar);
}

/// Converts `tensor` to f32. A fill stays a fill, so that later passes still
/// see that a sum starts from zero.
static Value extendTensor(ImplicitLocOpBuilder &b, Value tensor) {
  Value empty = buildEmpty(b, tensor, b.getF32Type());
  if (auto fill = tensor.getDefiningOp<linalg::FillOp>();
      fill && fill.value().getType() == getElementTypeOrSelf(tensor))
    return linalg::FillOp::create(b, extend(b, fill.value()), empty).result();
  return buildElementwise(b, tensor, empty,
                          [](ImplicitLocOpBuilder &body, ValueRange elements) {
                            return extend(body, elements[0]);
                          })
      .getResult(0);
}

/// Changes `init` and its result to f32, and rounds that result for its users.
static void widenDestination(DestinationStyleOpInterface op, OpOperand &init) {
  ImplicitLocOpBuilder b(op.getLoc(), op);
  Type narrow = getElementTypeOrSelf(init.get());
  Value result = op.getTiedOpResult(&init),
        empty = buildEmpty(b, init.get(), narrow);
  init.set(extendTensor(b, init.get()));
  result.setType(init.get().getType());
  b.setInsertionPointAfter(op);
  linalg::GenericOp rounded = buildElementwise(
      b, result, empty, [&](ImplicitLocOpBuilder &body, ValueRange elements) {
        auto rounding = arith::TruncFOp::create(body, narrow, elements[0]);
        rounding.setFastmath(arith::FastMathFlags::contract);
        return rounding;
      });
  result.replaceAllUsesExcept(rounded.getResult(0), rounded);
}

/// If `op` sums bf16 or f16 terms into `init`, returns the addition or the
/// subtraction that does so.
static Operation *findNarrowSum(LinalgOp op, OpOperand &init) {
  if (!isNarrowTensor(init.get()) || op.getNumReductionLoops() == 0)
    return nullptr;
  Value accumulator = op.getMatchingBlockArgument(&init);
  Operation *sum = op.getMatchingYieldValue(&init)->get().getDefiningOp();
  if (!accumulator.hasOneUse() || *accumulator.user_begin() != sum)
    return nullptr;
  return isa<arith::AddFOp, arith::SubFOp>(sum) && sum->hasOneUse() ? sum
                                                                    : nullptr;
}

/// Makes the arithmetic `op` compute in f32. If it adds a multiplication's
/// result, that is not rounded either, as in any library's matmul.
static void widenArithmetic(Operation *op) {
  ImplicitLocOpBuilder b(op->getLoc(), op);
  for (OpOperand &operand : op->getOpOperands()) {
    auto multiply = operand.get().getDefiningOp<arith::MulFOp>();
    if (multiply && !isa<arith::MulFOp>(op) && multiply->hasOneUse())
      widenArithmetic(multiply);
    else if (!operand.get().getType().isF32())
      operand.set(extend(b, operand.get()));
  }
  op->getResult(0).setType(b.getF32Type());
}

static void widenLinalgOp(LinalgOp op) {
  if (llvm::none_of(op.getDpsInitsMutable(),
                    [&](OpOperand &init) { return findNarrowSum(op, init); }))
    return;
  if (!isa<linalg::GenericOp>(op)) {
    IRRewriter rewriter(op);
    FailureOr<linalg::GenericOp> generic =
        linalg::generalizeNamedOp(rewriter, op);
    if (failed(generic))
      return;
    op = *generic;
  }
  for (OpOperand &init : op.getDpsInitsMutable()) {
    Operation *sum = findNarrowSum(op, init);
    if (!sum)
      continue;
    op.getMatchingBlockArgument(&init).setType(
        Float32Type::get(op.getContext()));
    widenArithmetic(sum);
    widenDestination(cast<DestinationStyleOpInterface>(*op), init);
  }
}

static void widenScatter(compute::ScatterOp op) {
  OpOperand &updates = op->getOpOperand(1);
  if (!op.getAccumulate() || !isNarrowTensor(op->getOperand(2)))
    return;
  ImplicitLocOpBuilder b(op.getLoc(), op);
  if (isNarrowTensor(updates.get()))
    updates.set(extendTensor(b, updates.get()));
  widenDestination(op, op->getOpOperand(2));
}

void dtensor::widenAccumulators(Operation *root) {
  root->walk([](Operation *op) {
    if (auto structured = dyn_cast<LinalgOp>(op))
      widenLinalgOp(structured);
    else if (auto scatter = dyn_cast<compute::ScatterOp>(op))
      widenScatter(scatter);
  });
}

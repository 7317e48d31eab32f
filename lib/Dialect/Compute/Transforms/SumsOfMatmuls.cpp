//===- SumsOfMatmuls.cpp - Matmuls that share one accumulator -------------===//

#include "SumsOfMatmuls.h"

#include "dtensor/Dialect/Utils/Elementwise.h"
#include "dtensor/Dialect/Utils/Generics.h"
#include "dtensor/Support/ElementBytes.h"
#include "mlir/IR/Dominance.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/PatternMatch.h"
#include "mlir/IR/TypeUtilities.h"
#include "mlir/Transforms/RegionUtils.h"

using namespace mlir;
using namespace mlir::dtensor;
using linalg::GenericOp;

namespace {
/// An operand of an addition that is the result of a matmul with no other user,
/// possibly through an `expand_shape`.
struct Term {
  static std::optional<Term> match(Value value) {
    auto expand = value.getDefiningOp<tensor::ExpandShapeOp>();
    auto matmul = (expand ? expand.getSrc() : value).getDefiningOp<GenericOp>();
    // A bf16 or f16 accumulator would be rounded after each step of the sum.
    if (!matmul || !isMatmul(matmul) || !matmul->hasOneUse() ||
        !value.hasOneUse() || getElementBytes(getElementTypeOrSelf(value)) < 4)
      return std::nullopt;
    return Term{value, matmul, expand ? expand.getReassociation() : nullptr};
  }

  Value value;
  GenericOp matmul;
  ArrayAttr reassociation;
};
} // namespace

/// If `op` adds the results of two matmuls, makes the later matmul accumulate
/// into the result of the earlier one, and erases `op`.
static void foldSumOfMatmuls(RewriterBase &rewriter, GenericOp op) {
  if (!op.hasPureTensorSemantics() || !isPlainSum(op))
    return;
  std::optional<Term> first = Term::match(op.getInputs()[0]),
                      second = Term::match(op.getInputs()[1]);
  if (!first || !second || first->reassociation != second->reassociation ||
      !llvm::all_equal({first->value.getType(), second->value.getType(),
                        op.getResult(0).getType()}))
    return;
  if (second->matmul->isBeforeInBlock(first->matmul))
    std::swap(first, second);
  OpOperand *init = second->matmul.getDpsInitOperand(0);
  auto fill = init->get().getDefiningOp<GenericOp>();
  Value start = fill ? getFillValue(fill) : nullptr;
  if (!start || !matchPattern(start, m_AnyZeroFloat()) ||
      init->get().getType() != first->matmul.getResult(0).getType())
    return;
  init->set(first->matmul.getResult(0));
  rewriter.replaceOp(op, second->value);
  if (first->reassociation)
    rewriter.eraseOp(first->value.getDefiningOp());
}

static bool hasIdentityMaps(GenericOp op) {
  return llvm::all_of(op.getIndexingMapsArray(),
                      [](AffineMap map) { return map.isIdentity(); });
}

/// Matches a generic with one user, which rounds the result of a matmul that
/// has no other. It may also add its init, as `foldRoundedSum` makes it do.
static GenericOp matchRounded(Value value) {
  auto op = value.getDefiningOp<GenericOp>();
  if (!op || !value.hasOneUse() || !op.isSingleInputOutput() ||
      !roundsMatmul(op) || !hasIdentityMaps(op))
    return nullptr;
  auto matmul = op.getInputs().front().getDefiningOp<GenericOp>();
  return isMatmul(matmul) ? op : nullptr;
}

/// Whether `op` adds two tensors in a wider type, and rounds the sum.
static bool isWidenedSum(GenericOp op) {
  Block &body = *op.getBody();
  auto extended = [&](unsigned index) {
    return m_Op<arith::ExtFOp>(matchers::m_Val(body.getArgument(index)));
  };
  return op.getNumDpsInputs() == 2 && op.getNumDpsInits() == 1 &&
         hasIdentityMaps(op) && llvm::hasNItems(body, 5) &&
         matchPattern(body.getTerminator()->getOperand(0),
                      m_Op<arith::TruncFOp>(
                          m_Op<arith::AddFOp>(extended(0), extended(1))));
}

/// If `op` adds two rounded results of matmuls, makes the later rounding add
/// the earlier one in place, which a library call can do, and erases `op`.
static void foldRoundedSum(RewriterBase &rewriter, GenericOp op) {
  if (!op.hasPureTensorSemantics() || !(isPlainSum(op) || isWidenedSum(op)))
    return;
  GenericOp first = matchRounded(op.getInputs()[0]),
            second = matchRounded(op.getInputs()[1]);
  if (!first || !second ||
      !llvm::all_equal({first->getResultTypes()[0], second->getResultTypes()[0],
                        op->getResultTypes()[0]}))
    return;
  if (second->isBeforeInBlock(first))
    std::swap(first, second);
  Block &body = *second.getBody();
  if (!llvm::hasNItems(body, 2) ||
      body.front().getOperand(0) != body.getArgument(0))
    return;
  second.getDpsInitOperand(0)->set(first.getResult(0));
  rewriter.setInsertionPointToStart(&body);
  Value sums = body.getArgument(0);
  Operation *rounding = &body.front();
  Value earlier = arith::ExtFOp::create(rewriter, op.getLoc(), sums.getType(),
                                        body.getArgument(1));
  rounding->setOperand(
      0, arith::AddFOp::create(rewriter, op.getLoc(), sums, earlier));
  rewriter.replaceOp(op, second.getResults());
}

/// If `copy` puts what matmuls have accumulated into a slice of an empty
/// tensor, as the padding for a collective does, they accumulate there instead.
/// Fusion cannot merge a copy into an op that reads its init.
static void accumulateInSlice(RewriterBase &rewriter, GenericOp copy,
                              DominanceInfo &dominance) {
  if (!copy.hasPureTensorSemantics() || !linalg::isaCopyOpInterface(copy))
    return;
  Value sums = copy.getInputs().front();
  auto slice =
      copy.getOutputs().front().getDefiningOp<tensor::ExtractSliceOp>();
  auto last = sums.getDefiningOp<GenericOp>();
  if (!slice || !slice->hasOneUse() || slice.getType() != sums.getType() ||
      !slice.getSource().getDefiningOp<tensor::EmptyOp>() || !last ||
      !(isMatmul(last) || roundsMatmul(last)))
    return;
  GenericOp first;
  for (Value value = sums; !value.getDefiningOp<tensor::EmptyOp>();
       value = first.getOutputs().front()) {
    first = value.getDefiningOp<GenericOp>();
    if (!first || first.getNumResults() != 1 || !value.hasOneUse())
      return;
  }
  if (first == last || failed(moveValueDefinitions(rewriter, slice.getResult(),
                                                   first, dominance)))
    return;
  first.getDpsInitOperand(0)->set(slice);
  rewriter.replaceOp(copy, sums);
}

void dtensor::foldSumsOfMatmuls(func::FuncOp function, bool foldsRounded) {
  IRRewriter rewriter(function.getContext());
  for (auto op : llvm::make_early_inc_range(function.getOps<GenericOp>()))
    foldSumOfMatmuls(rewriter, op);
  if (foldsRounded)
    for (auto op : llvm::make_early_inc_range(function.getOps<GenericOp>()))
      foldRoundedSum(rewriter, op);
  DominanceInfo dominance;
  for (auto op : llvm::make_early_inc_range(function.getOps<GenericOp>()))
    accumulateInSlice(rewriter, op, dominance);
}

//===- Generics.cpp - Recognizing and normalizing linalg ops --------------===//

#include "dtensor/Dialect/Utils/Generics.h"

#include "dtensor/Dialect/Utils/Elementwise.h"
#include "mlir/Dialect/Linalg/Transforms/Transforms.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

void dtensor::normalizeLinalgOps(Operation *root) {
  IRRewriter rewriter(root->getContext());
  root->walk([&](linalg::LinalgOp op) {
    auto generic = dyn_cast<linalg::GenericOp>(*op);
    if (!generic) {
      rewriter.setInsertionPoint(op);
      generic = linalg::generalizeNamedOp(rewriter, op).value_or(nullptr);
    }
    if (!generic)
      return;
    for (OpOperand *input : generic.getDpsInputOperands())
      if (generic.isScalar(input))
        generic.getMatchingBlockArgument(input).replaceAllUsesWith(
            input->get());
  });
}

bool dtensor::isMultiplyAdd(linalg::GenericOp op) {
  if (op.getNumDpsInputs() != 2 || op.getNumDpsInits() != 1)
    return false;
  Block *body = op.getBody();
  Value a = body->getArgument(0), b = body->getArgument(1);
  Value c = body->getArgument(2);
  bool is16Bit = a.getType().isF16() || a.getType().isBF16();
  bool typesFit = is16Bit ? c.getType().isF32()
                          : a.getType() == c.getType() &&
                                isa<Float32Type, Float64Type>(c.getType());
  if (!typesFit || a.getType() != b.getType() ||
      body->getOperations().size() != (is16Bit ? 5 : 3))
    return false;

  auto add =
      body->getTerminator()->getOperand(0).getDefiningOp<arith::AddFOp>();
  if (!add || !llvm::is_contained(add.getOperands(), c))
    return false;
  Value term = add.getLhs() == c ? add.getRhs() : add.getLhs();
  auto multiply = term.getDefiningOp<arith::MulFOp>();
  if (!multiply)
    return false;
  auto unextended = [](Value value) {
    auto extend = value.getDefiningOp<arith::ExtFOp>();
    return extend ? extend.getIn() : value;
  };
  Value lhs = unextended(multiply.getLhs()),
        rhs = unextended(multiply.getRhs());
  return (lhs == a && rhs == b) || (lhs == b && rhs == a);
}

bool dtensor::isMatmul(linalg::GenericOp op) {
  if (!isMultiplyAdd(op) || op.getNumReductionLoops() == 0)
    return false;
  SmallVector<AffineMap> maps = op.getIndexingMapsArray();
  return getUnusedDimsBitVector(maps[0]) != getUnusedDimsBitVector(maps[1]);
}

bool dtensor::needsMatmulKernel(linalg::GenericOp op) {
  auto isOtherWork = [](Operation *user) {
    auto generic = dyn_cast<linalg::GenericOp>(user);
    return generic && !isMatmul(generic);
  };
  return isMatmul(op) &&
         llvm::none_of(op.getDpsInputOperands(), [&](OpOperand *input) {
           return coversOnce(op, input) &&
                  llvm::any_of(input->get().getUsers(), isOtherWork);
         });
}

std::pair<Value, unsigned> dtensor::getIndexedDim(linalg::LinalgOp op,
                                                  unsigned loop) {
  AffineExpr index = getAffineDimExpr(loop, op.getContext());
  for (OpOperand &operand : op->getOpOperands())
    if (auto dim = op.getMatchingIndexingMap(&operand).getResultPosition(index))
      return {operand.get(), *dim};
  llvm_unreachable("a loop indexes no operand");
}

bool dtensor::writesWhole(linalg::GenericOp op, OpOperand &operand) {
  AffineMap map = op.getMatchingIndexingMap(&operand);
  for (auto [index, size] :
       llvm::zip_equal(map.getResults(), op.getShape(&operand)))
    if (!isa<AffineDimExpr>(index) && size != 1)
      return false;
  return map.dropZeroResults().isProjectedPermutation();
}

bool dtensor::coversOnce(linalg::GenericOp op, OpOperand *operand) {
  return writesWhole(op, *operand) &&
         op.getMatchingIndexingMap(operand).dropZeroResults().isPermutation();
}

linalg::GenericOp dtensor::getInitFill(OpOperand &init) {
  auto isInit = [](OpOperand &use) {
    auto op = dyn_cast<linalg::GenericOp>(use.getOwner());
    return op && op.isDpsInit(&use) &&
           op->getBlock() == use.get().getParentBlock();
  };
  auto fill = init.get().getDefiningOp<linalg::GenericOp>();
  return fill && getFillValue(fill) && llvm::all_of(fill->getUses(), isInit)
             ? fill
             : nullptr;
}

linalg::GenericOp dtensor::getStartingFill(OpOperand &init) {
  linalg::GenericOp fill = getInitFill(init);
  if (!fill || !fill->hasOneUse())
    return nullptr;
  auto op = cast<linalg::GenericOp>(init.getOwner());
  // The loops that reduce any output run innermost. So this output must be
  // reduced over all of those, or else be visited once at each element.
  llvm::SmallBitVector reduced(op.getNumLoops());
  for (OpOperand &output : op.getDpsInitsMutable()) {
    if (!writesWhole(op, output))
      return nullptr;
    reduced |= getUnusedDimsBitVector(op.getMatchingIndexingMap(&output));
  }
  llvm::SmallBitVector own =
      getUnusedDimsBitVector(op.getMatchingIndexingMap(&init));
  return own == reduced || own.none() ? fill : nullptr;
}

SmallVector<linalg::GenericOp> dtensor::getSweeps(Block &block) {
  return llvm::filter_to_vector(
      block.getOps<linalg::GenericOp>(), [](linalg::GenericOp op) {
        return op->use_empty() || !getInitFill(*op->use_begin());
      });
}

Value dtensor::getFillValue(linalg::GenericOp op) {
  Block *body = op.getBody();
  if (op.getNumDpsInits() != 1 || !llvm::hasSingleElement(*body) ||
      !coversOnce(op, op.getDpsInitOperand(0)))
    return nullptr;
  Value value = body->getTerminator()->getOperand(0);
  return value.getParentBlock() == body ? nullptr : value;
}

Value dtensor::buildFill(OpBuilder &builder, Value scalar, Value init) {
  ImplicitLocOpBuilder located(init.getLoc(), builder);
  return buildElementwise(
             located, {}, init,
             [&](ImplicitLocOpBuilder &, ValueRange) { return scalar; })
      .getResult(0);
}

/// Whether an input of the elementwise `op` comes from a matmul, through at
/// most `depth` more elementwise ops on f32 that have no other user.
static bool followsMatmul(linalg::GenericOp op, int depth) {
  return op.getNumReductionLoops() == 0 &&
         llvm::any_of(op.getInputs(), [&](Value input) {
           auto producer = input.getDefiningOp<linalg::GenericOp>();
           return producer && input.hasOneUse() &&
                  getElementTypeOrSelf(input).isF32() &&
                  (dtensor::isMatmul(producer) ||
                   (depth > 0 && followsMatmul(producer, depth - 1)));
         });
}

bool dtensor::roundsMatmul(linalg::GenericOp op) {
  Operation *yield = op.getBody()->getTerminator();
  return yield->getNumOperands() == 1 &&
         yield->getOperand(0).getDefiningOp<arith::TruncFOp>() &&
         followsMatmul(op, /*depth=*/1);
}

dtensor::MatmulLoops::MatmulLoops(ArrayRef<AffineMap> maps,
                                  ArrayRef<int64_t> extents) {
  constexpr int absent = -2, innermost = -1;
  // For each loop and operand, the loop that indexes the next dimension.
  SmallVector<std::array<int, 3>> next(extents.size(),
                                       {absent, absent, absent});
  for (auto [operand, map] : llvm::enumerate(maps)) {
    int inner = innermost;
    for (AffineExpr index : llvm::reverse(map.getResults()))
      if (auto loop = dyn_cast<AffineDimExpr>(index);
          loop && extents[loop.getPosition()] != 1)
        next[loop.getPosition()][operand] =
            std::exchange(inner, static_cast<int>(loop.getPosition()));
  }
  for (auto [loop, inner] : llvm::enumerate(next)) {
    int other = *llvm::max_element(inner);
    bool merges = other >= 0 && llvm::all_of(llvm::seq(3), [&](int operand) {
                    return inner[operand] ==
                           (next[other][operand] == absent ? absent : other);
                  });
    if (extents[loop] == 1 || merges)
      continue;
    auto [a, b, c] = inner;
    ++(c == absent   ? reduced
       : b == absent ? left
       : a == absent ? right
                     : batch);
  }
}

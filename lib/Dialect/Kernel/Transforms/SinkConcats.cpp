//===- SinkConcats.cpp - Elementwise work on pieces -----------------------===//

#include "PassDetail.h"
#include "mlir/IR/TypeUtilities.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_SINKCONCATSPASS
#include "dtensor/Dialect/Kernel/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;
using linalg::GenericOp;

/// Each piece gets its own copy of the code.
static constexpr size_t maxPieces = 4;
/// Pieces with shorter runs of elements would leave vector lanes idle.
static constexpr int64_t minRun = 8;

namespace {
/// The elements [begin, begin + size) along one dimension.
struct Piece {
  unsigned dim;
  int64_t begin, size;
};
} // namespace

/// `op`, if it can compute any part of its result from parts of its inputs.
static GenericOp matchElementwise(Operation *op) {
  auto found = dyn_cast_or_null<GenericOp>(op);
  if (!found || !found.hasPureTensorSemantics() || op->getNumResults() != 1 ||
      found.getNumReductionLoops() > 0 || found.hasIndexSemantics() ||
      found.payloadUsesValueFromOperand(found.getDpsInitOperand(0)))
    return nullptr;
  SmallVector<AffineMap> maps = found.getIndexingMapsArray();
  bool isSimple =
      maps.back().isPermutation() && llvm::all_of(maps, [](AffineMap map) {
        return map.isProjectedPermutation(/*allowZeroInResults=*/true);
      });
  bool checks = llvm::any_of(*found.getBlock(), [](Operation &nested) {
    return !isMemoryEffectFree(&nested);
  });
  return isSimple && !checks ? found : nullptr;
}

static bool hasLongRuns(Value piece, unsigned dim) {
  ArrayRef<int64_t> run =
      cast<ShapedType>(piece.getType()).getShape().drop_front(dim);
  return ShapedType::isStaticShape(run) &&
         ShapedType::getNumElements(run) >= minRun;
}

/// A copy of `op` that computes only `piece` of its result, which has `sizes`.
/// If `ready` is not null, `readyPiece` is what it needs of that input.
static Value computePiece(ImplicitLocOpBuilder &builder, GenericOp op,
                          Piece piece, ArrayRef<OpFoldResult> sizes,
                          OpOperand *ready = nullptr, Value readyPiece = {}) {
  AffineMap toResult = op.getIndexingMapsArray().back();
  auto slice = [&](OpOperand *input) -> Value {
    SmallVector<OpFoldResult> offsets, extents;
    bool isWhole = true;
    for (auto [index, loop] :
         llvm::enumerate(op.getMatchingIndexingMap(input).getResults())) {
      std::optional<unsigned> dim = toResult.getResultPosition(loop);
      offsets.push_back(
          builder.getIndexAttr(dim == piece.dim ? piece.begin : 0));
      extents.push_back(
          dim ? sizes[*dim]
              : tensor::getMixedSize(builder, op.getLoc(), input->get(),
                                     static_cast<int64_t>(index)));
      isWhole &= dim != piece.dim && isa<Attribute>(extents.back());
    }
    if (isWhole)
      return input->get();
    SmallVector<OpFoldResult> strides(offsets.size(), builder.getIndexAttr(1));
    return tensor::ExtractSliceOp::create(builder, input->get(), offsets,
                                          extents, strides);
  };
  SmallVector<Value> operands;
  for (OpOperand *input : op.getDpsInputOperands())
    operands.push_back(input == ready ? readyPiece : slice(input));
  operands.push_back(tensor::EmptyOp::create(
      builder, sizes, getElementTypeOrSelf(op.getResult(0))));
  return clone(builder, op.getOperation(), operands.back().getType(), operands)
      ->getResult(0);
}

/// The dimension of `op`'s result that `dim` of `input` runs along.
static unsigned findResultDim(GenericOp op, OpOperand *input, unsigned dim) {
  return op.getIndexingMapsArray()
      .back()
      .getResultPosition(op.getMatchingIndexingMap(input).getResult(dim))
      .value_or(0);
}

/// f(concat(a, b), x) becomes concat(f(a, x[:n]), f(b, x[n:])).
static void sinkConcatBelow(GenericOp op) {
  for (OpOperand *input : op.getDpsInputOperands()) {
    auto concat = input->get().getDefiningOp<tensor::ConcatOp>();
    if (!concat || !concat->hasOneUse() ||
        concat.getInputs().size() > maxPieces ||
        !op.getMatchingIndexingMap(input).isPermutation())
      continue;
    auto from = static_cast<unsigned>(concat.getDim());
    unsigned dim = findResultDim(op, input, from);
    Value result = op->getResult(0);
    // A transpose may not bring the joint inward.
    if (dim > from || cast<ShapedType>(result.getType()).isDynamicDim(dim) ||
        !llvm::all_of(concat.getInputs(),
                      [&](Value piece) { return hasLongRuns(piece, from); }))
      continue;

    ImplicitLocOpBuilder builder(op.getLoc(), op);
    SmallVector<Value> pieces;
    SmallVector<OpFoldResult> sizes =
        tensor::getMixedSizes(builder, op.getLoc(), op.getOutputs().front());
    int64_t begin = 0;
    for (Value piece : concat.getInputs()) {
      int64_t size = cast<ShapedType>(piece.getType()).getDimSize(from);
      sizes[dim] = builder.getIndexAttr(size);
      pieces.push_back(
          computePiece(builder, op, {dim, begin, size}, sizes, input, piece));
      begin += size;
    }
    result.replaceAllUsesWith(
        tensor::ConcatOp::create(builder, result.getType(), dim, pieces));
    op.erase();
    concat.erase();
    return;
  }
}

/// What `op` takes of its source, if it is a slice along one static dimension.
/// It may also leave out the ends of dynamic ones.
static std::optional<Piece> matchPiece(Operation *op) {
  auto taken = dyn_cast<tensor::ExtractSliceOp>(op);
  if (!taken || !taken.hasUnitStride() ||
      taken.getType().getRank() != taken.getSourceType().getRank())
    return std::nullopt;
  ArrayRef<int64_t> whole = taken.getSourceType().getShape();
  std::optional<Piece> piece;
  for (auto [dim, begin, size] :
       llvm::enumerate(taken.getStaticOffsets(), taken.getStaticSizes())) {
    if (begin == 0 && size == whole[dim])
      continue;
    if (piece || ShapedType::isDynamicShape({begin, size, whole[dim]}))
      return std::nullopt;
    piece = Piece{static_cast<unsigned>(dim), begin, size};
  }
  return piece;
}

/// f(x)[:n] becomes f(x[:n]), where that repeats no arithmetic.
static void hoistSlicesAbove(GenericOp op) {
  SmallVector<std::pair<Operation *, Piece>> slices;
  bool isDisjoint = true;
  for (Operation *user : op->getUsers()) {
    std::optional<Piece> piece = matchPiece(user);
    if (!piece || slices.size() == 2 * maxPieces || !user->hasOneUse() ||
        !hasLongRuns(user->getResult(0), piece->dim) ||
        !isa<GenericOp, tensor::ConcatOp>(*user->user_begin())) {
      isDisjoint = false;
      continue;
    }
    for (auto [other, known] : slices)
      isDisjoint &= known.dim == piece->dim &&
                    (known.begin + known.size <= piece->begin ||
                     piece->begin + piece->size <= known.begin);
    slices.emplace_back(user, *piece);
  }
  if (!isDisjoint && !llvm::hasSingleElement(*op.getBlock()))
    return;
  for (auto [user, piece] : slices) {
    ImplicitLocOpBuilder builder(op.getLoc(), user);
    user->getResult(0).replaceAllUsesWith(
        computePiece(builder, op, piece,
                     cast<tensor::ExtractSliceOp>(user).getMixedSizes()));
    user->erase();
  }
  if (op->use_empty())
    op.erase();
}

namespace {
struct SinkConcats : dtensor::impl::SinkConcatsPassBase<SinkConcats> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (failed(verifyStraightLine(function)))
      return signalPassFailure();
    normalizeLinalgOps(function);
    for (Operation &op : llvm::make_early_inc_range(function.front()))
      if (GenericOp elementwise = matchElementwise(&op))
        sinkConcatBelow(elementwise);
    for (GenericOp op :
         llvm::to_vector(llvm::reverse(function.front().getOps<GenericOp>())))
      if (matchElementwise(op))
        hoistSlicesAbove(op);
    eraseDeadOps(function);
  }
};
} // namespace

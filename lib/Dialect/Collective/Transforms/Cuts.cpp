//===- Cuts.cpp - Running ops on chunks of their tensors ------------------===//

#include "Cuts.h"

#include "Estimates.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::collective;

bool Cut::fits(Type tensor) const {
  auto type = cast<RankedTensorType>(tensor);
  return type.hasStaticShape() && type.getNumElements() > 0 &&
         type.getDimSize(dim) % (outer * count) == 0;
}

RankedTensorType Cut::getChunkType(Type tensor) const {
  auto type = cast<RankedTensorType>(tensor);
  SmallVector<int64_t> shape(type.getShape());
  shape[dim] /= count;
  return type.clone(shape);
}

//===----------------------------------------------------------------------===//
// Following a cut
//===----------------------------------------------------------------------===//

bool collective::canCutLoops(Operation *op) {
  auto structured = dyn_cast<linalg::LinalgOp>(op);
  if (!structured || !structured.hasPureTensorSemantics() ||
      op->getNumResults() != 1 || structured.hasDynamicShape() ||
      !isMemoryEffectFree(op))
    return false;
  WalkResult walk = op->walk([](Operation *inner) {
    return isa<linalg::IndexOp, tensor::ExtractOp>(inner)
               ? WalkResult::interrupt()
               : WalkResult::advance();
  });
  return !walk.wasInterrupted() &&
         llvm::all_of(structured.getIndexingMapsArray(), [](AffineMap map) {
           return map.isProjectedPermutation(/*allowZeroInResults=*/true);
         });
}

/// `cut` of one operand of a structured op, as the cut of another.
static std::optional<Cut> translate(OpOperand &from, OpOperand &to, Cut cut) {
  auto op = cast<linalg::LinalgOp>(from.getOwner());
  AffineExpr loop = op.getMatchingIndexingMap(&from).getResult(cut.dim);
  std::optional<unsigned> dim =
      op.getMatchingIndexingMap(&to).getResultPosition(loop);
  if (!dim)
    return std::nullopt;
  return Cut{*dim, cut.outer, cut.count};
}

std::optional<Cut> collective::getOperandCut(OpOperand &operand, Cut cut) {
  return translate(operand.getOwner()->getOpOperands().back(), operand, cut);
}

static std::optional<Cut> follow(tensor::CollapseShapeOp op, Cut cut) {
  for (auto [dim, group] : llvm::enumerate(op.getReassociationIndices())) {
    int64_t before = 1;
    for (int64_t member : group) {
      if (member == cut.dim)
        return Cut{static_cast<unsigned>(dim), before * cut.outer, cut.count};
      before *= op.getSrcType().getDimSize(member);
    }
  }
  return std::nullopt;
}

static std::optional<Cut> follow(tensor::ExpandShapeOp op, Cut cut) {
  ReassociationIndices group = op.getReassociationIndices()[cut.dim];
  for (int64_t member : group) {
    cut.dim = member;
    if (cut.fits(op.getType()))
      return cut;
    int64_t size = op.getType().getDimSize(member);
    if (size < 1 || cut.outer % size != 0)
      break;
    cut.outer /= size;
  }
  return std::nullopt;
}

std::optional<Cut> collective::followCut(OpOperand &use, Cut cut) {
  return TypeSwitch<Operation *, std::optional<Cut>>(use.getOwner())
      .Case<tensor::CollapseShapeOp, tensor::ExpandShapeOp>(
          [&](auto view) { return follow(view, cut); })
      .Case([&](AllGatherOp) { return Cut{cut.dim + 1, cut.outer, cut.count}; })
      .Case([&](ReduceScatterOp) -> std::optional<Cut> {
        if (cut.dim == 0)
          return std::nullopt;
        return Cut{cut.dim - 1, cut.outer, cut.count};
      })
      .Case([&](WaitOp wait) {
        return use.get() == wait.getFuture() ? std::optional(cut)
                                             : std::nullopt;
      })
      .Default([&](Operation *op) -> std::optional<Cut> {
        if (!canCutLoops(op) || llvm::count(op->getOperands(), use.get()) != 1)
          return std::nullopt;
        return translate(use, op->getOpOperands().back(), cut);
      });
}

//===----------------------------------------------------------------------===//
// Building chunks
//===----------------------------------------------------------------------===//

/// The groups that give the slabs of `cut` a dimension of their own.
static SmallVector<ReassociationIndices> getSlabGroups(int64_t rank, Cut cut) {
  SmallVector<ReassociationIndices> groups;
  for (int64_t dim : llvm::seq(rank))
    groups.push_back({dim > cut.dim ? dim + 1 : dim});
  groups[cut.dim].push_back(cut.dim + 1);
  return groups;
}

/// Runs `build` on views of `tensors` in which the cut is that of a whole
/// dimension.
static Value onSlabs(ImplicitLocOpBuilder &b, ValueRange tensors, Cut cut,
                     function_ref<Value(ValueRange, unsigned dim)> build) {
  if (cut.outer == 1)
    return build(tensors, cut.dim);
  auto type = cast<RankedTensorType>(tensors.front().getType());
  SmallVector<int64_t> shape(type.getShape());
  shape[cut.dim] /= cut.outer;
  shape.insert(shape.begin() + cut.dim, cut.outer);
  SmallVector<ReassociationIndices> groups = getSlabGroups(type.getRank(), cut);
  auto slabs = llvm::map_to_vector(tensors, [&](Value whole) -> Value {
    return tensor::ExpandShapeOp::create(b, type.clone(shape), whole, groups);
  });
  return tensor::CollapseShapeOp::create(b, build(slabs, cut.dim + 1), groups);
}

Value collective::takeChunk(ImplicitLocOpBuilder &b, Value whole, Cut cut,
                            int64_t index) {
  if (whole.getDefiningOp<tensor::EmptyOp>())
    return tensor::EmptyOp::create(b, cut.getChunkType(whole.getType()),
                                   ValueRange());
  if (auto fill = whole.getDefiningOp<linalg::FillOp>())
    return linalg::FillOp::create(
               b, fill.value(),
               tensor::EmptyOp::create(b, cut.getChunkType(whole.getType()),
                                       ValueRange())
                   .getResult())
        .result();
  return onSlabs(b, whole, cut, [&](ValueRange slabs, unsigned dim) -> Value {
    ArrayRef<int64_t> shape = cast<ShapedType>(slabs[0].getType()).getShape();
    SmallVector<OpFoldResult> offsets(shape.size(), b.getIndexAttr(0));
    SmallVector<OpFoldResult> strides(shape.size(), b.getIndexAttr(1));
    auto sizes = getAsIndexOpFoldResult(b.getContext(), shape);
    sizes[dim] = b.getIndexAttr(shape[dim] / cut.count);
    offsets[dim] = b.getIndexAttr(shape[dim] / cut.count * index);
    return tensor::ExtractSliceOp::create(b, slabs[0], offsets, sizes, strides);
  });
}

Value collective::joinChunks(ImplicitLocOpBuilder &b, ValueRange chunks,
                             Cut cut) {
  return onSlabs(b, chunks, cut, [&](ValueRange slabs, unsigned dim) -> Value {
    return tensor::ConcatOp::create(b, dim, slabs);
  });
}

Operation *collective::cloneOnChunk(ImplicitLocOpBuilder &b, Operation *op,
                                    Cut cut, int64_t index, IRMapping &chunks) {
  b.setLoc(op->getLoc());
  auto operands = llvm::map_to_vector(op->getOpOperands(), [&](OpOperand &use) {
    if (chunks.contains(use.get()) || !isa<linalg::LinalgOp>(op))
      return chunks.lookupOrDefault(use.get());
    std::optional<Cut> its = getOperandCut(use, cut);
    return its ? takeChunk(b, use.get(), *its, index) : use.get();
  });
  Operation *clone = b.clone(*op);
  clone->setOperands(operands);
  Value result = clone->getResult(0);
  if (auto future = dyn_cast<FutureType>(result.getType()))
    result.setType(FutureType::get(cut.getChunkType(future.getValueType())));
  else
    result.setType(cut.getChunkType(result.getType()));
  if (auto expand = dyn_cast<tensor::ExpandShapeOp>(clone))
    expand.setStaticOutputShape(expand.getType().getShape());
  chunks.map(op->getResult(0), result);
  return clone;
}

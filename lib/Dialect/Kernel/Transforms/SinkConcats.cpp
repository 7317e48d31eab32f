//===- SinkConcats.cpp - Elementwise ops on slices ------------------------===//

#include "PassDetail.h"
#include "dtensor/Analysis/Shapes.h"
#include "dtensor/Dialect/Utils/LocalSizes.h"
#include "mlir/IR/TypeUtilities.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_SINKCONCATSPASS
#include "dtensor/Dialect/Kernel/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;
using linalg::GenericOp;

/// Like `isBeforeInBlock`, which would renumber the block after each insertion.
static bool comesBefore(Operation *a, Operation *b) {
  Operation *afterA = a, *afterB = b;
  while (afterA && afterB && afterA != b && afterB != a) {
    afterA = afterA->getNextNode();
    afterB = afterB->getNextNode();
  }
  return a != b && (afterA == b || !afterB);
}

/// A limit on code size, since each slice gets its own copy of the op.
static constexpr size_t maxSlices = 4;
/// Slices with fewer contiguous elements than this would leave vector lanes
/// idle.
static constexpr int64_t minRun = 8;

namespace {
/// The elements [begin, begin + size) along one dimension.
struct Slice {
  unsigned dim;
  int64_t begin, size;
};
} // namespace

/// Returns `op` if it is elementwise, so that any slice of its result can be
/// computed from slices of its inputs. Otherwise returns null.
static GenericOp matchElementwise(Operation *op) {
  auto found = dyn_cast_or_null<GenericOp>(op);
  if (!found || !found.hasPureTensorSemantics() || op->getNumResults() != 1 ||
      found.getNumReductionLoops() > 0 || found.hasIndexSemantics() ||
      found.payloadUsesValueFromOperand(found.getDpsInitOperand(0)))
    return nullptr;
  SmallVector<AffineMap> maps = found.getIndexingMapsArray();
  bool isSimple =
      maps.back().isPermutation() && llvm::all_of(maps, [](AffineMap map) {
        return map.dropZeroResults().isProjectedPermutation();
      });
  bool checks = llvm::any_of(*found.getBlock(), [](Operation &nested) {
    return !isMemoryEffectFree(&nested);
  });
  return isSimple && !checks ? found : nullptr;
}

static bool hasLongRuns(Value slice, unsigned dim) {
  ArrayRef<int64_t> run =
      cast<ShapedType>(slice.getType()).getShape().drop_front(dim);
  return ShapedType::isStaticShape(run) &&
         ShapedType::getNumElements(run) >= minRun;
}

/// If `tensor` is a concatenation, and the given slice of it is one of its
/// inputs, returns that input. Otherwise returns null.
static Value findPiece(Value tensor, ArrayRef<OpFoldResult> offsets,
                       ArrayRef<OpFoldResult> sizes) {
  auto concat = tensor.getDefiningOp<tensor::ConcatOp>();
  if (!concat)
    return nullptr;
  SmallVector<int64_t> shape = decomposeMixedValues(sizes).first,
                       begin(shape.size(), 0);
  for (Value piece : concat.getInputs()) {
    ArrayRef<int64_t> own = cast<ShapedType>(piece.getType()).getShape();
    if (ShapedType::isDynamic(own[concat.getDim()]))
      break;
    if (own == ArrayRef(shape) && decomposeMixedValues(offsets).first == begin)
      return piece;
    begin[concat.getDim()] += own[concat.getDim()];
  }
  return nullptr;
}

/// Clones `op` to compute only `slice` of its result, whose shape is `sizes`.
/// If `ready` is not null, `readySlice` is the matching slice of that input.
static Value computeSlice(ImplicitLocOpBuilder &builder, GenericOp op,
                          Slice slice, ArrayRef<OpFoldResult> sizes,
                          OpOperand *ready = nullptr, Value readySlice = {}) {
  AffineMap toResult = op.getIndexingMapsArray().back();
  auto sliceInput = [&](OpOperand *input) -> Value {
    SmallVector<OpFoldResult> offsets, extents;
    bool isWhole = true;
    for (auto [index, loop] :
         llvm::enumerate(op.getMatchingIndexingMap(input).getResults())) {
      std::optional<unsigned> dim = toResult.getResultPosition(loop);
      offsets.push_back(
          builder.getIndexAttr(dim == slice.dim ? slice.begin : 0));
      extents.push_back(
          dim ? sizes[*dim]
              : tensor::getMixedSize(builder, op.getLoc(), input->get(),
                                     static_cast<int64_t>(index)));
      isWhole &= dim != slice.dim && isa<Attribute>(extents.back());
    }
    if (isWhole)
      return input->get();
    if (Value piece = findPiece(input->get(), offsets, extents))
      return piece;
    SmallVector<OpFoldResult> strides(offsets.size(), builder.getIndexAttr(1));
    return tensor::ExtractSliceOp::create(builder, input->get(), offsets,
                                          extents, strides);
  };
  SmallVector<Value> operands;
  for (OpOperand *input : op.getDpsInputOperands())
    operands.push_back(input == ready ? readySlice : sliceInput(input));
  operands.push_back(tensor::EmptyOp::create(
      builder, sizes, getElementTypeOrSelf(op.getResult(0))));
  return clone(builder, op.getOperation(), operands.back().getType(), operands)
      ->getResult(0);
}

/// The dimension of the result of `op` that corresponds to `dim` of `input`.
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
        concat.getInputs().size() > maxSlices ||
        !op.getMatchingIndexingMap(input).isPermutation())
      continue;
    auto from = static_cast<unsigned>(concat.getDim());
    unsigned dim = findResultDim(op, input, from);
    Value result = op->getResult(0);
    // If `op` transposes, the concatenated dimension must not move inward,
    // which would shorten the contiguous runs.
    if (dim > from || cast<ShapedType>(result.getType()).isDynamicDim(dim) ||
        !llvm::all_of(concat.getInputs(),
                      [&](Value slice) { return hasLongRuns(slice, from); }))
      continue;

    ImplicitLocOpBuilder builder(op.getLoc(), op);
    SmallVector<Value> slices;
    SmallVector<OpFoldResult> sizes =
        tensor::getMixedSizes(builder, op.getLoc(), op.getOutputs().front());
    int64_t begin = 0;
    for (Value slice : concat.getInputs()) {
      int64_t size = cast<ShapedType>(slice.getType()).getDimSize(from);
      sizes[dim] = builder.getIndexAttr(size);
      slices.push_back(
          computeSlice(builder, op, {dim, begin, size}, sizes, input, slice));
      begin += size;
    }
    result.replaceAllUsesWith(
        tensor::ConcatOp::create(builder, result.getType(), dim, slices));
    SetVector<Operation *> concats;
    for (Value other : op.getInputs())
      if (other.getDefiningOp<tensor::ConcatOp>())
        concats.insert(other.getDefiningOp());
    op.erase();
    for (Operation *other : concats)
      if (other->use_empty())
        other->erase();
    return;
  }
}

/// If `op` takes or puts a slice of `whole` along one static dimension, returns
/// its range. It may also truncate dynamic dimensions.
static std::optional<Slice> matchSlice(OffsetSizeAndStrideOpInterface op,
                                       Value part, Value whole) {
  ArrayRef<int64_t> shape = cast<ShapedType>(whole.getType()).getShape();
  if (!op.hasUnitStride() ||
      cast<ShapedType>(part.getType()).getRank() != std::ssize(shape))
    return std::nullopt;
  std::optional<Slice> slice;
  for (auto [dim, begin, size] :
       llvm::enumerate(op.getStaticOffsets(), op.getStaticSizes())) {
    if (begin == 0 && size == shape[dim])
      continue;
    if (slice || ShapedType::isDynamicShape({begin, size, shape[dim]}))
      return std::nullopt;
    slice = Slice{static_cast<unsigned>(dim), begin, size};
  }
  return slice;
}

/// An insertion into a fill becomes a concatenation with smaller fills.
static void concatenateWithFills(tensor::InsertSliceOp op, Shapes &shapes) {
  auto fill = op.getDest().getDefiningOp<GenericOp>();
  Value scalar = fill ? getFillValue(fill) : nullptr;
  std::optional<Slice> slice = matchSlice(op, op.getSource(), op.getDest());
  if (!scalar || !slice || !hasLongRuns(op.getSource(), slice->dim))
    return;
  for (auto [dim, size] : llvm::enumerate(op.getMixedSizes()))
    if (dim != slice->dim &&
        shapes.lift(size) != shapes.getSize(op, static_cast<int64_t>(dim)))
      return;

  ImplicitLocOpBuilder builder(op.getLoc(), op);
  SmallVector<Value> pieces;
  auto addFill = [&](int64_t length) {
    SmallVector<OpFoldResult> sizes = op.getMixedSizes();
    sizes[slice->dim] = builder.getIndexAttr(length);
    if (length > 0)
      pieces.push_back(
          buildFill(builder, scalar,
                    tensor::EmptyOp::create(builder, sizes, scalar.getType())));
  };
  addFill(slice->begin);
  pieces.push_back(op.getSource());
  addFill(op.getType().getDimSize(slice->dim) - slice->begin - slice->size);
  op.replaceAllUsesWith(
      tensor::ConcatOp::create(builder, op.getType(), slice->dim, pieces)
          .getResult());
  shapes.erase(op);
}

/// f(x)[:n] becomes f(x[:n]), where that repeats no costly arithmetic.
static void hoistSlicesAbove(GenericOp op) {
  // Equal slices are computed once.
  SmallVector<std::pair<Slice, SmallVector<tensor::ExtractSliceOp>>> slices;
  bool isDisjoint = true;
  for (Operation *user : op->getUsers()) {
    auto taken = dyn_cast<tensor::ExtractSliceOp>(user);
    std::optional<Slice> slice =
        taken ? matchSlice(taken, taken, taken.getSource()) : std::nullopt;
    if (!slice || slices.size() == 2 * maxSlices ||
        !hasLongRuns(taken, slice->dim) ||
        !llvm::all_of(taken->getUsers(),
                      llvm::IsaPred<GenericOp, tensor::ConcatOp>)) {
      isDisjoint = false;
      continue;
    }
    auto *equal = llvm::find_if(slices, [&](auto &known) {
      return known.second.front().isSameAs(taken, isEqualConstantIntOrValue);
    });
    if (equal != slices.end()) {
      equal->second.push_back(taken);
      continue;
    }
    for (const Slice &known : llvm::make_first_range(slices))
      isDisjoint &= known.dim == slice->dim &&
                    (known.begin + known.size <= slice->begin ||
                     slice->begin + slice->size <= known.begin);
    slices.push_back({*slice, {taken}});
  }
  if (!isDisjoint && !llvm::all_of(op.getBody()->without_terminator(),
                                   llvm::IsaPred<arith::ExtFOp>))
    return;
  for (auto &[slice, equal] : slices) {
    tensor::ExtractSliceOp first = *llvm::min_element(equal, comesBefore);
    ImplicitLocOpBuilder builder(op.getLoc(), first);
    Value computed = computeSlice(builder, op, slice, first.getMixedSizes());
    for (tensor::ExtractSliceOp taken : equal) {
      taken.replaceAllUsesWith(computed);
      taken.erase();
    }
  }
  if (op->use_empty())
    op.erase();
}

/// Replaces the slices that take all of a tensor with dynamic sizes.
static void bypassWholeSlices(func::FuncOp function) {
  Shapes shapes(function);
  for (auto slice : function.getOps<tensor::ExtractSliceOp>())
    if (slice.getType() == slice.getSourceType() && slice.hasUnitStride() &&
        slice.hasZeroOffset() &&
        shapes.getShape(slice) == shapes.getShape(slice.getSource()))
      slice.replaceAllUsesWith(slice.getSource());
}

namespace {
struct SinkConcats : dtensor::impl::SinkConcatsPassBase<SinkConcats> {
  using Base::Base;

  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (failed(verifyStraightLine(function)))
      return signalPassFailure();
    normalizeLinalgOps(function);
    {
      Shapes shapes(function);
      for (auto op :
           llvm::make_early_inc_range(function.getOps<tensor::InsertSliceOp>()))
        concatenateWithFills(op, shapes);
    }
    for (Operation &op : llvm::make_early_inc_range(function.front()))
      if (GenericOp elementwise = matchElementwise(&op))
        sinkConcatBelow(elementwise);
    // Equal slices must have the same values for their dynamic sizes.
    if (failed(resolveSizes(function)))
      return signalPassFailure();
    for (GenericOp op :
         llvm::to_vector(llvm::reverse(function.front().getOps<GenericOp>())))
      if (matchElementwise(op) && !(keepsEpilogues && roundsMatmul(op)))
        hoistSlicesAbove(op);
    bypassWholeSlices(function);
    eraseDeadOps(function);
    if (failed(resolveSizes(function)))
      signalPassFailure();
  }
};
} // namespace

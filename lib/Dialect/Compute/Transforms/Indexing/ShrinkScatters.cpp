//===- ShrinkScatters.cpp - Scatters with smaller operands ----------------===//
//
// An embedding's gradient scatters rows into a table of zeros. As it is traced,
// it has an index for each element, and each rank makes the whole table before
// it takes its shard.
//
//===----------------------------------------------------------------------===//

#include "Indexing/Permutations.h"
#include "dtensor/Dialect/Compute/Transforms/Passes.h"
#include "dtensor/Dialect/Utils/Elementwise.h"
#include "dtensor/Dialect/Utils/Generics.h"
#include "dtensor/Dialect/Utils/LocalSizes.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/TypeUtilities.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_SHRINKSCATTERSPASS
#include "dtensor/Dialect/Compute/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;
using arith::CmpIPredicate;
using linalg::GenericOp;

/// If a generic computes the indices of `scatter`, shrinks them to size 1 in
/// the dimensions along which they repeat.
static void shrinkIndices(compute::ScatterOp scatter) {
  OpOperand &indices = scatter->getOpOperand(0);
  auto maker = indices.get().getDefiningOp<GenericOp>();
  if (!maker || !hasSimpleMaps(maker))
    return;
  OpOperand *init = maker.getDpsInitOperand(0);
  AffineMap map = maker.getMatchingIndexingMap(init);
  if (!map.isPermutation() || maker.payloadUsesValueFromOperand(init))
    return;
  auto repeats = [&](unsigned dim) {
    unsigned loop = map.getDimPosition(dim);
    return dim != scatter.getDim() &&
           cast<ShapedType>(indices.get().getType()).getDimSize(dim) != 1 &&
           !readsIndex(maker, loop) &&
           llvm::none_of(maker.getDpsInputOperands(), [&](OpOperand *input) {
             return maker.getMatchingIndexingMap(input).isFunctionOfDim(loop);
           });
  };
  auto dims = llvm::filter_to_vector(llvm::seq(map.getNumResults()), repeats);
  if (dims.empty())
    return;

  ImplicitLocOpBuilder b(maker.getLoc(), maker);
  SmallVector<OpFoldResult> sizes =
      tensor::getMixedSizes(b, b.getLoc(), init->get());
  for (unsigned dim : dims)
    sizes[dim] = b.getIndexAttr(1);
  Value empty = tensor::EmptyOp::create(b, sizes, b.getI64Type());
  auto small = cast<GenericOp>(b.clone(*maker));
  small.getDpsInitOperand(0)->set(empty);
  small.getResult(0).setType(cast<RankedTensorType>(empty.getType()));
  indices.set(small.getResult(0));
  if (maker->use_empty())
    maker.erase();
}

/// Returns the only user of `scatter`, if that takes a range of its dimension
/// and all of the others. The sizes must be static, and the range not empty.
static tensor::ExtractSliceOp findSlice(compute::ScatterOp scatter) {
  auto slice = scatter->hasOneUse()
                   ? dyn_cast<tensor::ExtractSliceOp>(*scatter->user_begin())
                   : nullptr;
  if (!slice || !slice.hasUnitStride() || !slice.getType().hasStaticShape() ||
      !slice.getSourceType().hasStaticShape() ||
      slice.getType().getRank() != slice.getSourceType().getRank())
    return nullptr;
  SmallVector<int64_t> shape(slice.getSourceType().getShape());
  int64_t length = slice.getType().getDimSize(scatter.getDim());
  shape[scatter.getDim()] = length;
  return length > 0 && slice.getType().getShape() == ArrayRef(shape) ? slice
                                                                     : nullptr;
}

/// Makes a scatter that adds to zeros compute only the slice that is used. An
/// update outside the slice becomes a zero that is added inside it. Those are
/// spread over the slice, since one thread adds all updates of an element.
static void shrinkResult(compute::ScatterOp scatter) {
  tensor::ExtractSliceOp slice = findSlice(scatter);
  if (!slice || !scatter.getAccumulate() ||
      !isFloatZeros(scatter.getOutputs().front()))
    return;
  ImplicitLocOpBuilder b(scatter.getLoc(), slice);
  size_t dim = scatter.getDim();
  Type i64 = b.getI64Type();
  auto constant = [&](int64_t value) -> Value {
    return arith::ConstantIntOp::create(b, i64, value);
  };
  auto isBelow = [&](Value index, Value end) -> Value {
    return arith::CmpIOp::create(b, CmpIPredicate::ult, index, end);
  };
  auto buildEmptyLike = [&](Value like) -> Value {
    return tensor::EmptyOp::create(b,
                                   tensor::getMixedSizes(b, b.getLoc(), like),
                                   getElementTypeOrSelf(like));
  };
  Value begin = getValueOrCreateCastToIndexLike(
      b, b.getLoc(), i64,
      getValueOrCreateConstantIndexOp(b, b.getLoc(),
                                      slice.getMixedOffsets()[dim]));
  Value length = constant(slice.getType().getDimSize(dim));
  Value total = constant(slice.getSourceType().getDimSize(dim));

  Value indices = scatter.getInputs()[0], updates = scatter.getInputs()[1];
  auto renumber = [&](ImplicitLocOpBuilder &, ValueRange index) -> Value {
    Value local = arith::SubIOp::create(b, index[0], begin);
    Value inside = arith::RemUIOp::create(b, local, length);
    // An index that is out of range remains an error.
    return arith::SelectOp::create(b, isBelow(index[0], total), inside,
                                   constant(-1));
  };
  auto mask = [&](ImplicitLocOpBuilder &, ValueRange pair) -> Value {
    Value local = arith::SubIOp::create(b, pair[0], begin);
    return arith::SelectOp::create(
        b, isBelow(local, length), pair[1],
        arith::ConstantOp::create(b, b.getZeroAttr(pair[1].getType())));
  };
  Value targets =
      buildElementwise(b, indices, buildEmptyLike(indices), renumber)
          .getResult(0);
  GenericOp masked =
      buildElementwise(b, {indices, updates}, buildEmptyLike(updates), mask);
  SmallVector<AffineMap> maps = masked.getIndexingMapsArray();
  SmallVector<AffineExpr> broadcast(maps.front().getResults());
  for (auto [expr, size] : llvm::zip_equal(
           broadcast, cast<ShapedType>(indices.getType()).getShape()))
    if (size == 1)
      expr = b.getAffineConstantExpr(0);
  maps.front() = AffineMap::get(broadcast.size(), 0, broadcast, b.getContext());
  masked.setIndexingMapsAttr(b.getAffineMapArrayAttr(maps));

  Type element = slice.getType().getElementType();
  Value zero = arith::ConstantOp::create(b, b.getZeroAttr(element));
  Value zeros = buildFill(b, zero, buildEmptyLike(slice));
  slice->replaceAllUsesWith(compute::ScatterOp::create(
      b, zeros.getType(), {targets, masked.getResult(0)}, zeros, dim,
      /*accumulate=*/true, /*unique=*/false));
  Value unused = scatter.getOutputs().front();
  slice.erase();
  scatter.erase();
  eraseIfUnused(unused.getDefiningOp());
}

namespace {
struct ShrinkScatters : dtensor::impl::ShrinkScattersPassBase<ShrinkScatters> {
  void runOnOperation() override {
    auto getScatters = [&] {
      return llvm::filter_to_vector(
          getOperation().getOps<compute::ScatterOp>(),
          [](compute::ScatterOp op) {
            return op.hasPureTensorSemantics() &&
                   llvm::none_of(op->getOperandTypes(), isPlaced);
          });
    };
    if (getScatters().empty())
      return markAllAnalysesPreserved();
    llvm::for_each(getScatters(), shrinkIndices);
    llvm::for_each(getScatters(), shrinkResult);
    if (failed(resolveSizes(getOperation())))
      signalPassFailure();
  }
};
} // namespace

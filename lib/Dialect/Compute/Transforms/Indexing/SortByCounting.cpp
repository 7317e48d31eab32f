//===- SortByCounting.cpp - A counting sort made of generics --------------===//
//
// In a stable sort, the place of element i is the number of elements j with
// (key[j], j) < (key[i], i). A short vector compares all pairs. A longer one is
// cut into blocks, and compares the pairs within each block. For the rest it
// counts `below[v][b]`, the keys less than v in the blocks up to b. An element
// with the key v in block b comes after
//
//   below[v + 1][b - 1]              elements of earlier blocks, and
//   below[v][last] - below[v][b]     elements of later blocks.
//
//===----------------------------------------------------------------------===//

#include "Indexing/Permutations.h"
#include "Indexing/RunningCounts.h"
#include "dtensor/Dialect/Compute/Transforms/Passes.h"
#include "dtensor/Dialect/Utils/Elementwise.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/IR/TypeUtilities.h"

namespace mlir::dtensor {
#define GEN_PASS_DEF_SORTBYCOUNTINGPASS
#include "dtensor/Dialect/Compute/Transforms/Passes.h.inc"
} // namespace mlir::dtensor

using namespace mlir;
using namespace mlir::dtensor;
using arith::CmpIPredicate;
using compute::TopKOp;
using linalg::GenericOp;

/// Each element costs a comparison for each possible key, and one for each
/// element of its block.
static constexpr int64_t maxKeys = 1024, blockSize = 128;
/// Up to this length, comparing all pairs takes less time than one more launch.
static constexpr int64_t shortLength = 1024;

namespace {
class CountingSort {
public:
  CountingSort(TopKOp op, int64_t numKeys, Shapes &shapes)
      : b(op.getLoc(), op), shapes(shapes), keys(op.getInputs().front()),
        numKeys(numKeys), length(shapes.buildShape(b, op.getLoc(), keys)[0]),
        isShort(shapes.isNonNegative(shortLength - shapes.getSize(keys, 0))) {}

  /// Where each key goes.
  Value buildPlaces() {
    return isShort ? buildPlacesInRows(keys, length) : buildPlacesByBlocks();
  }
  /// Where each sorted key comes from.
  Value buildOrder(Value places);
  Value buildSortedKeys(Value order);

private:
  Value index(int64_t value) {
    return arith::ConstantIndexOp::create(b, value);
  }
  Value loop(unsigned number) { return linalg::IndexOp::create(b, number); }
  Value toIndex(Value integer) {
    return arith::IndexCastOp::create(b, b.getIndexType(), integer);
  }
  Value compare(CmpIPredicate predicate, Value lhs, Value rhs) {
    return arith::CmpIOp::create(b, predicate, lhs, rhs);
  }
  Value extract(Value tensor, ValueRange indices) {
    return tensor::ExtractOp::create(b, tensor, indices);
  }
  /// Builds a reduction that counts where `holds` is true.
  Value count(ValueRange inputs, ArrayRef<OpFoldResult> shape,
              ArrayRef<SmallVector<unsigned>> dims,
              function_ref<Value(ValueRange)> holds);
  Value buildPlacesInRows(Value rows, ArrayRef<OpFoldResult> shape);
  Value buildBlocks(ArrayRef<OpFoldResult> shape);
  Value buildPlacesByBlocks();

  ImplicitLocOpBuilder b;
  Shapes &shapes;
  Value keys;
  int64_t numKeys;
  OpFoldResult length;
  bool isShort;
};
} // namespace

Value CountingSort::count(ValueRange inputs, ArrayRef<OpFoldResult> shape,
                          ArrayRef<SmallVector<unsigned>> dims,
                          function_ref<Value(ValueRange)> holds) {
  Type i64 = b.getI64Type();
  return buildGeneric(
      b, inputs, buildZeros(b, shape, i64), dims, [&](ValueRange elements) {
        Value one = arith::ExtUIOp::create(b, i64, holds(elements));
        return arith::AddIOp::create(b, elements.back(), one);
      });
}

/// The place of each key within its row, which is the last dimension.
Value CountingSort::buildPlacesInRows(Value rows,
                                      ArrayRef<OpFoldResult> shape) {
  unsigned rank = shape.size();
  SmallVector<unsigned> own = llvm::to_vector(llvm::seq(rank)), other = own;
  other.back() = rank;
  return count({rows, rows}, shape, {own, other, own}, [&](ValueRange pair) {
    Value isEarlier = compare(CmpIPredicate::slt, loop(rank), loop(rank - 1));
    return arith::SelectOp::create(
        b, isEarlier, compare(CmpIPredicate::sle, pair[1], pair[0]),
        compare(CmpIPredicate::slt, pair[1], pair[0]));
  });
}

/// The keys with a block in each row. The last is padded with `numKeys`, which
/// comes before no key.
Value CountingSort::buildBlocks(ArrayRef<OpFoldResult> shape) {
  if (getConstantIntValue(length).value_or(1) % blockSize == 0)
    return tensor::ExpandShapeOp::create(
        b,
        cast<ShapedType>(keys.getType())
            .clone(decomposeMixedValues(shape).first),
        keys, ArrayRef<ReassociationIndices>{{0, 1}}, shape);
  Value end = getValueOrCreateConstantIndexOp(b, b.getLoc(), length);
  Type i32 = b.getI32Type();
  return buildFromIndices(b, shape, i32, [&](ValueRange at) {
    Value flat = arith::AddIOp::create(
        b, arith::MulIOp::create(b, at[0], index(blockSize)), at[1]);
    Value key =
        arith::SelectOp::create(b, compare(CmpIPredicate::slt, flat, end),
                                toIndex(extract(keys, flat)), index(numKeys));
    return arith::IndexCastOp::create(b, i32, key);
  });
}

Value CountingSort::buildPlacesByBlocks() {
  Value numBlocks = SizeBuilder(b, b.getLoc(), shapes)
                        .build(shapes.getSize(keys, 0).ceilDiv(blockSize));
  OpFoldResult shape[] = {getAsOpFoldResult(numBlocks),
                          b.getIndexAttr(blockSize)};
  Value blocks = buildBlocks(shape), inBlock = buildPlacesInRows(blocks, shape);

  OpFoldResult tableShape[] = {b.getIndexAttr(numKeys + 1), shape[0]};
  Value counts =
      count(blocks, tableShape, {{1, 2}, {0, 1}}, [&](ValueRange key) {
        return compare(CmpIPredicate::slt, toIndex(key[0]), loop(0));
      });
  Value empty = tensor::EmptyOp::create(b, tableShape, b.getI64Type());
  Value below = compute::ScanOp::create(b, empty.getType(), counts, empty,
                                        Reduction::Sum, /*dim=*/1)
                    .getResult(0);

  Value last = b.createOrFold<arith::SubIOp>(numBlocks, index(1));
  auto place = [&](ImplicitLocOpBuilder &, ValueRange elements) {
    ArithBuilder math(b, b.getLoc());
    Value key = toIndex(elements[0]), flat = loop(0), one = index(1);
    Value block = arith::DivUIOp::create(b, flat, index(blockSize));
    Value slot = arith::RemUIOp::create(b, flat, index(blockSize));
    // The first block reads out of bounds here, which gives 0.
    Value earlier = extract(below, {math.add(key, one), math.sub(block, one)});
    Value all = extract(below, {key, last});
    Value later = math.sub(all, extract(below, {key, block}));
    Value within = extract(inBlock, {block, slot});
    return math.add(math.add(earlier, later), within);
  };
  return buildElementwise(
             b, keys, tensor::EmptyOp::create(b, length, b.getI64Type()), place)
      .getResult(0);
}

/// A short vector is inverted by a reduction, which unlike a scatter can share
/// its launch with other ops.
Value CountingSort::buildOrder(Value places) {
  if (!isShort)
    return buildInverse(b, places, 0, shapes);
  Type i64 = b.getI64Type();
  return buildGeneric(
      b, places, buildZeros(b, length, i64), {{1}, {0}}, [&](ValueRange each) {
        Value isHere = compare(CmpIPredicate::eq, toIndex(each[0]), loop(0));
        Value from = arith::SelectOp::create(b, isHere, loop(1), index(0));
        return arith::AddIOp::create(b, each[1],
                                     arith::IndexCastOp::create(b, i64, from));
      });
}

Value CountingSort::buildSortedKeys(Value order) {
  Value empty = tensor::EmptyOp::create(b, length, getElementTypeOrSelf(keys));
  return buildGeneric(b, order, empty, {{0}, {0}}, [&](ValueRange from) {
    return extract(keys, toIndex(from[0]));
  });
}

/// Whether the program's results stay the same if the tensor at `use` is
/// permuted along `dim`. They do if all paths from it treat each element alike,
/// and end in a sum of integers.
static bool ignoresOrder(OpOperand &use, unsigned dim) {
  auto op = dyn_cast<GenericOp>(use.getOwner());
  if (!op || !op.isDpsInput(&use) || op.getNumResults() != 1)
    return false;
  auto loop =
      dyn_cast<AffineDimExpr>(op.getMatchingIndexingMap(&use).getResult(dim));
  if (!loop)
    return false;
  OpOperand *init = op.getDpsInitOperand(0);
  AffineMap resultMap = op.getMatchingIndexingMap(init);
  auto varies = [&](OpOperand *input) {
    return op.getMatchingIndexingMap(input).isFunctionOfDim(loop.getPosition());
  };
  if (readsIndex(op, loop.getPosition()) ||
      !resultMap.isProjectedPermutation() ||
      !op.getMatchingIndexingMap(&use).isProjectedPermutation() ||
      llvm::count_if(op.getDpsInputOperands(), varies) != 1)
    return false;

  Value accumulator = op.getMatchingBlockArgument(init);
  if (std::optional<unsigned> resultDim = resultMap.getResultPosition(loop))
    return accumulator.use_empty() &&
           llvm::all_of(op->getUses(), [&](OpOperand &next) {
             return ignoresOrder(next, *resultDim);
           });
  auto sum = op.getBody()
                 ->getTerminator()
                 ->getOperand(0)
                 .getDefiningOp<arith::AddIOp>();
  return sum && sum->hasOneUse() && accumulator.hasOneUse() &&
         *accumulator.user_begin() == sum;
}

/// Adds the ops that may have become unused to `replaced`.
static void sortByCounting(TopKOp op, Shapes &shapes, IndexAnalysis &analysis,
                           SmallVectorImpl<Operation *> &replaced) {
  Value keys = op.getInputs().front();
  if (!op.hasPureTensorSemantics() || !op.getSmallest() ||
      shapes.getShape(keys).size() != 1 || !isSort(op, shapes) ||
      keys.getType() != op.getResult(0).getType())
    return;
  auto range = dyn_cast_or_null<AffineConstantExpr>(analysis.findRange(keys));
  if (!range || range.getValue() > maxKeys)
    return;

  op.getResult(0).replaceUsesWithIf(
      keys, [](OpOperand &use) { return ignoresOrder(use, 0); });
  CountingSort sort(op, range.getValue(), shapes);
  Value places = sort.buildPlaces(), order = sort.buildOrder(places);
  Value sorted = sort.buildSortedKeys(order);
  for (Operation *user : op.getResult(1).getUsers())
    if (auto scatter = dyn_cast<compute::ScatterOp>(user);
        scatter && scatter.getInputs().front() == op.getResult(1) &&
        scatter.getResult(0).getType() == places.getType() &&
        isInversion(scatter, shapes, analysis)) {
      scatter.getResult(0).replaceAllUsesWith(places);
      replaced.push_back(scatter);
    }
  op.replaceAllUsesWith(ValueRange{sorted, order});
  replaced.append({op, sorted.getDefiningOp()});
}

namespace {
struct SortByCounting : dtensor::impl::SortByCountingPassBase<SortByCounting> {
  void runOnOperation() override {
    auto sorts = llvm::to_vector(getOperation().getOps<TopKOp>());
    auto scans = llvm::to_vector(getOperation().getOps<compute::ScanOp>());
    if (sorts.empty() && scans.empty())
      return markAllAnalysesPreserved();
    Shapes shapes(getOperation());
    IndexAnalysis analysis(shapes);
    SmallVector<Operation *> replaced;
    for (TopKOp op : sorts)
      sortByCounting(op, shapes, analysis, replaced);
    for (compute::ScanOp op : scans) {
      if (Value counts =
              buildRunningCounts(op, shortLength, shapes, analysis)) {
        op.getResult(0).replaceAllUsesWith(counts);
        replaced.push_back(op);
      }
    }
    eraseIfUnused(replaced);
  }
};
} // namespace

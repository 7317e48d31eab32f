//===- Chunking.cpp - Running ops on chunks of their tensors --------------===//

#include "Chunking.h"

#include "Estimates.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::collective;

std::optional<Chunking> Chunking::get(ShapedType type, unsigned dim,
                                      int64_t outer, int64_t count) {
  int64_t size = type.getDimSize(dim);
  bool isStatic = ShapedType::isStatic(size);
  if (llvm::is_contained(type.getShape(), 0))
    return std::nullopt;
  if (isStatic && size % (outer * count) == 0)
    return Chunking{dim, outer, count, size / (outer * count), count};
  // What is left over must not make the last chunk twice as long.
  if (outer == 1 && dim + 1 < type.getRank() &&
      (!isStatic || size >= count * count))
    return Chunking{dim, 1, size, 1, count};
  return std::nullopt;
}

//===----------------------------------------------------------------------===//
// Following a chunking through ops
//===----------------------------------------------------------------------===//

static Chunking moveTo(size_t dim, Chunking chunking) {
  chunking.dim = dim;
  return chunking;
}

/// Whether `tensor` is empty or filled, so that each chunk can build its own.
static bool isBlank(Value tensor) {
  return isa_and_present<tensor::EmptyOp, linalg::FillOp>(
      tensor.getDefiningOp());
}

bool collective::canChunkLoops(Operation *op) {
  auto structured = dyn_cast<linalg::LinalgOp>(op);
  if (!structured || !structured.hasPureTensorSemantics() ||
      op->getNumResults() != 1 || !isMemoryEffectFree(op))
    return false;
  WalkResult walk = op->walk([](Operation *inner) {
    return isa<linalg::IndexOp, tensor::ExtractOp>(inner)
               ? WalkResult::interrupt()
               : WalkResult::advance();
  });
  SmallVector<AffineMap> maps = structured.getIndexingMapsArray();
  if (walk.wasInterrupted() || !llvm::all_of(maps, [](AffineMap map) {
        return map.dropZeroResults().isProjectedPermutation();
      }))
    return false;
  return llvm::all_of(
      llvm::zip_equal(cast<ShapedType>(op->getResultTypes()[0]).getShape(),
                      maps.back().getResults()),
      [&](auto dim) {
        return ShapedType::isStatic(std::get<0>(dim)) ||
               (isa<AffineDimExpr>(std::get<1>(dim)) &&
                llvm::any_of(ArrayRef(maps).drop_back(), [&](AffineMap map) {
                  return map.getResultPosition(std::get<1>(dim)).has_value();
                }));
      });
}

/// Translates the chunking of one operand of a linalg op to another operand.
static std::optional<Chunking> translate(OpOperand &from, OpOperand &to,
                                         Chunking chunking) {
  auto op = cast<linalg::LinalgOp>(from.getOwner());
  AffineExpr loop = op.getMatchingIndexingMap(&from).getResult(chunking.dim);
  std::optional<unsigned> dim =
      op.getMatchingIndexingMap(&to).getResultPosition(loop);
  if (!dim)
    return std::nullopt;
  return moveTo(*dim, chunking);
}

std::optional<Chunking> collective::getOperandChunking(OpOperand &operand,
                                                       Chunking chunking) {
  return translate(operand.getOwner()->getOpOperands().back(), operand,
                   chunking);
}

/// The numbers of elements that `group` has before and after `dim`, if they are
/// static. Padding must stay at the end of its own dimension.
static std::optional<std::pair<int64_t, int64_t>>
measureAround(int64_t dim, ArrayRef<int64_t> group, ShapedType type,
              Chunking chunking) {
  int64_t before = 1, after = 1;
  for (int64_t other : group) {
    if (other == dim)
      continue;
    int64_t size = type.getDimSize(other);
    if (size < 1 || (size > 1 && chunking.unpadded))
      return std::nullopt;
    (other < dim ? before : after) *= size;
  }
  return std::pair(before, after);
}

static std::optional<Chunking> follow(tensor::CollapseShapeOp op,
                                      Chunking chunking) {
  for (auto [dim, group] : llvm::enumerate(op.getReassociationIndices())) {
    auto around = measureAround(chunking.dim, group, op.getSrcType(), chunking);
    if (!around || !llvm::is_contained(group, chunking.dim))
      continue;
    chunking.outer *= around->first;
    chunking.unit *= around->second;
    return moveTo(dim, chunking);
  }
  return std::nullopt;
}

static std::optional<Chunking> follow(tensor::ExpandShapeOp op,
                                      Chunking chunking) {
  ReassociationIndices group = op.getReassociationIndices()[chunking.dim];
  for (int64_t dim : group) {
    auto around = measureAround(dim, group, op.getType(), chunking);
    if (!around || chunking.outer % around->first != 0 ||
        chunking.unit % around->second != 0)
      continue;
    chunking.outer /= around->first;
    chunking.unit /= around->second;
    return moveTo(dim, chunking);
  }
  return std::nullopt;
}

/// Follows a slice that drops the padding at the end of the chunked dimension.
static std::optional<Chunking> follow(tensor::ExtractSliceOp op,
                                      Chunking chunking) {
  if (chunking.unpadded || !op.hasZeroOffset() || !op.hasUnitStride() ||
      op.getType().getRank() != op.getSourceType().getRank())
    return std::nullopt;
  for (auto [dim, size, whole] :
       llvm::enumerate(op.getStaticSizes(), op.getSourceType().getShape()))
    if (dim != chunking.dim && (size != whole || ShapedType::isDynamic(size)))
      return std::nullopt;
  chunking.unpadded = op.getMixedSizes()[chunking.dim];
  return chunking;
}

/// Follows an insertion that pads other dimensions than the chunked one.
static std::optional<Chunking> follow(tensor::InsertSliceOp op,
                                      Chunking chunking) {
  RankedTensorType source = op.getSourceType(), type = op.getType();
  if (chunking.unpadded || !op.getDest().getDefiningOp<tensor::EmptyOp>() ||
      !op.hasZeroOffset() || !op.hasUnitStride() ||
      source.getRank() != type.getRank() || type.isDynamicDim(chunking.dim) ||
      source.getDimSize(chunking.dim) != type.getDimSize(chunking.dim))
    return std::nullopt;
  return chunking;
}

static std::optional<Chunking> followLoops(OpOperand &use, Chunking chunking) {
  Operation *op = use.getOwner();
  if (!canChunkLoops(op) || llvm::count(op->getOperands(), use.get()) != 1)
    return std::nullopt;
  // Padding holds any bits, which only arithmetic on floats takes safely. And
  // no other operand has the padding.
  if (chunking.unpadded)
    for (OpOperand &other : op->getOpOperands())
      if (!isa<FloatType>(getElementTypeOrSelf(other.get())) ||
          (&other != &use && translate(use, other, chunking) &&
           !(&other == &op->getOpOperands().back() && isBlank(other.get()))))
        return std::nullopt;
  return translate(use, op->getOpOperands().back(), chunking);
}

std::optional<Chunking> collective::followChunking(OpOperand &use,
                                                   Chunking chunking) {
  if (use.getOperandNumber() > 0 && !isa<linalg::LinalgOp>(use.getOwner()))
    return std::nullopt;
  return TypeSwitch<Operation *, std::optional<Chunking>>(use.getOwner())
      .Case<tensor::CollapseShapeOp, tensor::ExpandShapeOp,
            tensor::ExtractSliceOp, tensor::InsertSliceOp>(
          [&](auto view) { return follow(view, chunking); })
      .Case([&](ReduceScatterOp) -> std::optional<Chunking> {
        if (chunking.dim == 0 || chunking.unpadded)
          return std::nullopt;
        return moveTo(chunking.dim - 1, chunking);
      })
      .Case([&](WaitOp) { return chunking; })
      .Default([&](Operation *) { return followLoops(use, chunking); });
}

//===----------------------------------------------------------------------===//
// Building chunks
//===----------------------------------------------------------------------===//

ChunkBuilder::ChunkBuilder(ImplicitLocOpBuilder &b, OpFoldResult blocks,
                           int64_t index, int64_t count)
    : b(b), blocks(blocks) {
  auto asValue = [&](OpFoldResult value) {
    return getValueOrCreateConstantIndexOp(b, b.getLoc(), value);
  };
  bool isLast = index + 1 == count;
  if (auto known = dyn_cast<Attribute>(blocks)) {
    int64_t all = cast<IntegerAttr>(known).getInt(), each = all / count;
    offset = b.getIndexAttr(each * index);
    size = b.getIndexAttr(isLast ? all - each * index : each);
    return;
  }
  size =
      arith::DivUIOp::create(b, asValue(blocks), asValue(b.getIndexAttr(count)))
          .getResult();
  offset = index == 0 ? b.getIndexAttr(0) : multiply(size, index);
  if (isLast)
    size =
        arith::SubIOp::create(b, asValue(blocks), asValue(offset)).getResult();
}

OpFoldResult ChunkBuilder::multiply(OpFoldResult value, int64_t factor) {
  if (auto known = dyn_cast<Attribute>(value))
    return b.getIndexAttr(cast<IntegerAttr>(known).getInt() * factor);
  if (factor == 1)
    return value;
  return arith::MulIOp::create(b, cast<Value>(value),
                               arith::ConstantIndexOp::create(b, factor))
      .getResult();
}

SmallVector<OpFoldResult> ChunkBuilder::getSizes(Value tensor) {
  return tensor::getMixedSizes(b, b.getLoc(), tensor);
}

/// The reassociation that gives the slabs of `chunking` a dimension of their
/// own.
static SmallVector<ReassociationIndices> getSlabGroups(int64_t rank,
                                                       Chunking chunking) {
  SmallVector<ReassociationIndices> groups;
  for (int64_t dim : llvm::seq(rank))
    groups.push_back({dim > chunking.dim ? dim + 1 : dim});
  groups[chunking.dim].push_back(chunking.dim + 1);
  return groups;
}

static RankedTensorType withSizes(Value like, ArrayRef<OpFoldResult> sizes) {
  return RankedTensorType::get(decomposeMixedValues(sizes).first,
                               getElementTypeOrSelf(like));
}

/// Gives the slabs of `tensor` their own dimension if there are several, so
/// that each chunk is one slice.
Value ChunkBuilder::splitSlabs(Value tensor, OpFoldResult numBlocks,
                               Chunking chunking) {
  if (chunking.outer == 1)
    return tensor;
  SmallVector<OpFoldResult> sizes = getSizes(tensor);
  auto groups = getSlabGroups(std::ssize(sizes), chunking);
  sizes[chunking.dim] = multiply(numBlocks, chunking.unit);
  sizes.insert(sizes.begin() + chunking.dim, b.getIndexAttr(chunking.outer));
  return tensor::ExpandShapeOp::create(b, withSizes(tensor, sizes), tensor,
                                       groups, sizes);
}

Value ChunkBuilder::mergeSlabs(Value slabs, Chunking chunking) {
  if (chunking.outer == 1)
    return slabs;
  return tensor::CollapseShapeOp::create(
      b, slabs,
      getSlabGroups(cast<ShapedType>(slabs.getType()).getRank() - 1, chunking));
}

static unsigned getBlockDim(Chunking chunking) {
  return chunking.dim + (chunking.outer > 1 ? 1 : 0);
}

SmallVector<Range> ChunkBuilder::getSlice(Value slabs, Chunking chunking) {
  auto slice = llvm::map_to_vector(getSizes(slabs), [&](OpFoldResult extent) {
    return Range{b.getIndexAttr(0), extent, b.getIndexAttr(1)};
  });
  slice[getBlockDim(chunking)].offset = multiply(offset, chunking.unit);
  slice[getBlockDim(chunking)].size = multiply(size, chunking.unit);
  return slice;
}

Value ChunkBuilder::take(Value whole, Chunking chunking) {
  Value slabs = splitSlabs(whole, blocks, chunking);
  return mergeSlabs(
      tensor::ExtractSliceOp::create(b, slabs, getSlice(slabs, chunking)),
      chunking);
}

Value ChunkBuilder::insert(Value chunk, Value joined, Chunking chunking) {
  Value slabs = splitSlabs(chunk, size, chunking);
  if (!joined) {
    SmallVector<OpFoldResult> sizes = getSizes(slabs);
    sizes[getBlockDim(chunking)] = multiply(blocks, chunking.unit);
    joined = tensor::EmptyOp::create(b, sizes, getElementTypeOrSelf(chunk));
  }
  return tensor::InsertSliceOp::create(b, slabs, joined,
                                       getSlice(slabs, chunking));
}

Value ChunkBuilder::finish(Value joined, Chunking chunking) {
  Value whole = mergeSlabs(joined, chunking);
  if (!chunking.unpadded)
    return whole;
  SmallVector<OpFoldResult> sizes = getSizes(whole);
  sizes[chunking.dim] = chunking.unpadded;
  return tensor::ExtractSliceOp::create(
      b, whole, SmallVector<OpFoldResult>(sizes.size(), b.getIndexAttr(0)),
      sizes, SmallVector<OpFoldResult>(sizes.size(), b.getIndexAttr(1)));
}

/// A blank destination for the linalg `op` on `inputs`. Its sizes come from
/// those, since the original's may be computed later.
Value ChunkBuilder::buildDestination(Operation *op, ValueRange inputs,
                                     Chunking chunking) {
  auto loops = cast<linalg::LinalgOp>(op);
  Value whole = op->getOperands().back();
  auto type = cast<ShapedType>(whole.getType());
  SmallVector<AffineMap> maps = loops.getIndexingMapsArray();
  auto sizes = getAsIndexOpFoldResult(b.getContext(), type.getShape());
  for (auto [dim, loop] : llvm::enumerate(maps.back().getResults()))
    for (auto [input, map] : llvm::zip(inputs, maps))
      if (auto its = map.getResultPosition(loop);
          its && dim != chunking.dim && type.isDynamicDim(dim))
        sizes[dim] = tensor::DimOp::create(b, input, *its).getResult();
  sizes[chunking.dim] = getExtent(chunking);
  Value empty = tensor::EmptyOp::create(b, sizes, type.getElementType());
  auto fill = whole.getDefiningOp<linalg::FillOp>();
  return fill ? linalg::FillOp::create(b, fill.value(), empty).result() : empty;
}

Value ChunkBuilder::clone(Operation *op, Chunking chunking) {
  b.setLoc(op->getLoc());
  Value result = op->getResult(0);
  auto withExtent = [&](SmallVector<OpFoldResult> sizes) {
    sizes[chunking.dim] = getExtent(chunking);
    return sizes;
  };
  auto cloneWith = [&](ValueRange operands, Type type) {
    Operation *copy = b.clone(*op);
    copy->setOperands(operands);
    copy->getResult(0).setType(type);
    return copy->getResult(0);
  };
  Value source = chunks.lookupOrDefault(op->getOperand(0)), chunk;
  if (isa<tensor::ExtractSliceOp>(op)) {
    chunk = source;
  } else if (auto collapse = dyn_cast<tensor::CollapseShapeOp>(op)) {
    chunk = tensor::CollapseShapeOp::create(b, source,
                                            collapse.getReassociationIndices());
  } else if (auto expand = dyn_cast<tensor::ExpandShapeOp>(op)) {
    SmallVector<OpFoldResult> sizes = withExtent(expand.getMixedOutputShape());
    chunk =
        tensor::ExpandShapeOp::create(b, withSizes(source, sizes), source,
                                      expand.getReassociationIndices(), sizes);
  } else if (auto pad = dyn_cast<tensor::InsertSliceOp>(op)) {
    Value empty = tensor::EmptyOp::create(
        b,
        withExtent(
            pad.getDest().getDefiningOp<tensor::EmptyOp>().getMixedSizes()),
        getElementTypeOrSelf(source));
    chunk = tensor::InsertSliceOp::create(
        b, source, empty, pad.getMixedOffsets(),
        withExtent(pad.getMixedSizes()), pad.getMixedStrides());
  } else if (isa<WaitOp>(op)) {
    chunk =
        cloneWith(source, cast<FutureType>(source.getType()).getValueType());
  } else if (auto future = dyn_cast<FutureType>(result.getType())) {
    if (isa<AllGatherOp>(op))
      source = take(source, moveTo(chunking.dim - 1, chunking));
    SmallVector<int64_t> shape(future.getValueType().getShape());
    auto sent = cast<ShapedType>(source.getType());
    shape[chunking.dim] =
        sent.getDimSize(chunking.dim + sent.getRank() - std::ssize(shape));
    chunk =
        cloneWith(source, FutureType::get(future.getValueType().clone(shape)));
  } else {
    SmallVector<Value> operands;
    for (OpOperand &use : op->getOpOperands()) {
      Value operand = use.get();
      std::optional<Chunking> its = getOperandChunking(use, chunking);
      if (&use == &op->getOpOperands().back() && isBlank(operand))
        operand = buildDestination(op, operands, chunking);
      else if (its)
        operand = chunks.contains(operand) ? chunks.lookup(operand)
                                           : take(operand, *its);
      operands.push_back(operand);
    }
    chunk = cloneWith(operands, operands.back().getType());
  }
  chunks.map(result, chunk);
  return chunk;
}

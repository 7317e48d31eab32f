//===- ViewIndices.cpp - Following an index through a view ----------------===//

#include "ViewIndices.h"

#include "dtensor/Dialect/Kernel/Transforms/SkinnyPlan.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace mlir::dtensor;

bool dtensor::isPlainView(Operation *op) {
  return isa_and_present<tensor::ExpandShapeOp, tensor::CollapseShapeOp,
                         tensor::ExtractSliceOp>(op);
}

/// Whether the strides within each of `groups` of `shape` are static.
static bool hasStaticStrides(ArrayRef<ReassociationIndices> groups,
                             ArrayRef<int64_t> shape) {
  return llvm::all_of(groups, [&](const ReassociationIndices &group) {
    ArrayRef<int64_t> sizes =
        shape.slice(group.front(), group.size()).drop_while([](int64_t size) {
          return size == 1;
        });
    return sizes.empty() || ShapedType::isStaticShape(sizes.drop_front());
  });
}

bool dtensor::isTraceableView(Operation *op) {
  if (auto expand = dyn_cast<tensor::ExpandShapeOp>(op))
    return hasStaticStrides(expand.getReassociationIndices(), getShape(expand));
  if (auto collapse = dyn_cast<tensor::CollapseShapeOp>(op))
    return hasStaticStrides(collapse.getReassociationIndices(),
                            getShape(collapse.getSrc()));
  if (!isa<tensor::ExtractSliceOp, tensor::InsertSliceOp>(op))
    return false;
  auto slice = cast<OffsetSizeAndStrideOpInterface>(op);
  bool inserts = isa<tensor::InsertSliceOp>(op);
  for (auto [offset, size, step, whole] :
       llvm::zip_equal(slice.getStaticOffsets(), slice.getStaticSizes(),
                       slice.getStaticStrides(),
                       getShape(op->getOperand(inserts ? 1 : 0)))) {
    bool isStatic = ShapedType::isStaticShape({offset, size, step, whole});
    bool isWhole = offset == 0 && step == 1 && size == whole;
    if (!isWhole &&
        (!isStatic || size == 0 || step < 1 || (inserts && step > 1)))
      return false;
  }
  return true;
}

/// The least and the greatest value of `index` in `box`, if they are known.
static std::optional<std::pair<int64_t, int64_t>>
getRange(AffineExpr index, ArrayRef<int64_t> box) {
  SmallVector<std::optional<int64_t>> lows(box.size(), 0), highs;
  for (int64_t size : box)
    highs.push_back(ShapedType::isStatic(size) ? std::optional(size - 1)
                                               : std::nullopt);
  auto bound = [&](bool isUpper) {
    return getBoundForAffineExpr(index, box.size(), 0, lows, highs, isUpper);
  };
  std::optional<int64_t> low = bound(false), high = bound(true);
  return low && high ? std::optional(std::pair(*low, *high)) : std::nullopt;
}

std::pair<AffineExpr, AffineExpr>
dtensor::divideIndex(AffineExpr index, int64_t size, ArrayRef<int64_t> box) {
  AffineExpr quotient = index * 0, rest = quotient;
  for (Indices terms = {index}; !terms.empty();) {
    AffineExpr term = terms.pop_back_val();
    if (term.getKind() == AffineExprKind::Add)
      terms.append({cast<AffineBinaryOpExpr>(term).getLHS(),
                    cast<AffineBinaryOpExpr>(term).getRHS()});
    else if (term.isMultipleOf(size))
      quotient = quotient + term.floorDiv(size);
    else
      rest = rest + term;
  }
  auto range = getRange(rest, box);
  if (range && range->first >= 0 && range->first / size == range->second / size)
    return {quotient + range->first / size, rest - range->first / size * size};
  return {index.floorDiv(size), index % size};
}

static Indices followExpand(tensor::ExpandShapeOp op, const Indices &indices) {
  ArrayRef<int64_t> shape = getShape(op);
  Indices source;
  for (const ReassociationIndices &group : op.getReassociationIndices()) {
    AffineExpr flat = getAffineConstantExpr(0, op.getContext());
    // Only dimensions of size 1 come before a dynamic one.
    for (int64_t dim : group)
      if (shape[dim] != 1)
        flat = ShapedType::isStatic(shape[dim])
                   ? flat * shape[dim] + indices[dim]
                   : indices[dim];
    source.push_back(flat);
  }
  return source;
}

static Indices followCollapse(tensor::CollapseShapeOp op,
                              const Indices &indices, ArrayRef<int64_t> box) {
  ArrayRef<int64_t> shape = getShape(op.getSrc());
  Indices source(shape.size(), getAffineConstantExpr(0, op.getContext()));
  for (auto [group, index] : llvm::zip(op.getReassociationIndices(), indices)) {
    auto dims = llvm::filter_to_vector(
        group, [&](int64_t dim) { return shape[dim] != 1; });
    if (dims.empty())
      continue;
    AffineExpr flat = index;
    for (int64_t dim : llvm::reverse(llvm::drop_begin(dims)))
      std::tie(flat, source[dim]) = divideIndex(flat, shape[dim], box);
    source[dims.front()] = flat;
  }
  return source;
}

static Indices followSlice(tensor::ExtractSliceOp op, const Indices &indices) {
  llvm::SmallBitVector dropped = op.getDroppedDims();
  const AffineExpr *kept = indices.begin();
  Indices source;
  for (auto [dim, offset, step] :
       llvm::enumerate(op.getStaticOffsets(), op.getStaticStrides()))
    source.push_back(dropped[dim]
                         ? getAffineConstantExpr(offset, op.getContext())
                         : *kept++ * step + offset);
  return source;
}

static Value followInsert(tensor::InsertSliceOp op, Indices &indices,
                          ArrayRef<int64_t> box, std::optional<Cut> &cut) {
  llvm::SmallBitVector dropped = op.getDroppedDims();
  Indices source;
  bool isInside = true;
  std::optional<Cut> found;
  for (auto [dim, index, begin, size] :
       llvm::enumerate(indices, op.getStaticOffsets(), op.getStaticSizes())) {
    if (!dropped[dim])
      source.push_back(index - begin);
    if (size == op.getDestType().getShape()[dim])
      continue;
    auto range = getRange(index, box);
    if (!range)
      return nullptr;
    auto [low, high] = *range;
    if (high < begin || low >= begin + size)
      return op.getDest();
    if (low >= begin && high < begin + size)
      continue;
    isInside = false;
    if (auto plain = dyn_cast<AffineDimExpr>(index - low))
      found = {plain.getPosition(), (low < begin ? begin : begin + size) - low};
  }
  if (!isInside) {
    cut = found;
    return nullptr;
  }
  indices = source;
  return op.getSource();
}

Value dtensor::followView(Operation *view, Indices &indices,
                          ArrayRef<int64_t> box, std::optional<Cut> &cut) {
  if (auto insert = dyn_cast<tensor::InsertSliceOp>(view))
    return followInsert(insert, indices, box, cut);
  if (auto expand = dyn_cast<tensor::ExpandShapeOp>(view))
    indices = followExpand(expand, indices);
  else if (auto collapse = dyn_cast<tensor::CollapseShapeOp>(view))
    indices = followCollapse(collapse, indices, box);
  else
    indices = followSlice(cast<tensor::ExtractSliceOp>(view), indices);
  return view->getOperand(0);
}

//===- Views.cpp - Memrefs as pointers and strides ------------------------===//

#include "Codegen/Views.h"

#include "mlir/Dialect/MemRef/IR/MemRef.h"

using namespace mlir;
using namespace mlir::dtensor;

View View::dense(Value pointer, Type element, ArrayRef<Size> sizes) {
  View view{pointer, element, {sizes.begin(), sizes.end()}, {}};
  view.strides.resize(sizes.size());
  Size stride = 1;
  for (size_t dim : llvm::reverse(llvm::seq(sizes.size()))) {
    view.strides[dim] = stride;
    stride = stride * sizes[dim];
  }
  return view;
}

Size View::getNumElements() const {
  return llvm::accumulate(sizes, Size(1), std::multiplies<>());
}

/// Keeps the factors of a multiplication separate, so that the size of a
/// collapsed dimension still compares equal to the product of its parts.
Size HostValues::getSize(Value index) const {
  if (auto product = index.getDefiningOp<arith::MulIOp>())
    return getSize(product.getLhs()) * getSize(product.getRhs());
  return Size(getScalar(index));
}

SmallVector<Size> HostValues::getSizes(ArrayRef<int64_t> shape,
                                       ValueRange dynamicSizes) const {
  auto dynamic = dynamicSizes.begin();
  return llvm::map_to_vector(shape, [&](int64_t size) {
    return ShapedType::isDynamic(size) ? getSize(*dynamic++) : Size(size);
  });
}

void HostValues::bindDense(Value memref, Value pointer,
                           ValueRange dynamicSizes) {
  auto type = cast<MemRefType>(memref.getType());
  views[memref] = View::dense(pointer, type.getElementType(),
                              getSizes(type.getShape(), dynamicSizes));
}

/// Like `getDroppedDims`, which tells dimensions of size 1 apart by their
/// strides and crashes on a subview with non-unit steps. It does not matter
/// which of them is dropped, since the elements are the same.
static llvm::SmallBitVector findDroppedDims(memref::SubViewOp slice) {
  if (slice.hasUnitStride())
    return slice.getDroppedDims();
  llvm::SmallBitVector dropped(slice.getSourceType().getRank());
  ArrayRef<int64_t> kept = slice.getType().getShape();
  for (auto [dim, size] : llvm::enumerate(slice.getStaticSizes()))
    if (!kept.empty() && kept.front() == size)
      kept = kept.drop_front();
    else
      dropped.set(dim);
  return dropped;
}

bool HostValues::bindView(Operation *op) {
  if (!isa<memref::ViewOp, memref::SubViewOp, memref::ExpandShapeOp,
           memref::CollapseShapeOp, memref::CastOp>(op) ||
      !isa<MemRefType>(op->getResult(0).getType()))
    return false;
  const View source = getView(op->getOperand(0));
  if (auto bytes = dyn_cast<memref::ViewOp>(op)) {
    bindDense(bytes,
              builder.address(source.pointer, source.element,
                              getScalar(bytes.getByteShift())),
              bytes.getSizes());
    return true;
  }

  View view{source.pointer, source.element, {}, {}};
  if (auto slice = dyn_cast<memref::SubViewOp>(op)) {
    auto offsets = getSizes(slice.getStaticOffsets(), slice.getOffsets());
    auto sizes = getSizes(slice.getStaticSizes(), slice.getSizes());
    auto steps = getSizes(slice.getStaticStrides(), slice.getStrides());
    llvm::SmallBitVector dropped = findDroppedDims(slice);
    Value start = builder.i64(0);
    for (auto [dim, stride] : llvm::enumerate(source.strides)) {
      start = builder.add(start, builder.i64(offsets[dim] * stride));
      if (!dropped[dim]) {
        view.sizes.push_back(sizes[dim]);
        view.strides.push_back(steps[dim] * stride);
      }
    }
    view.pointer = builder.address(source.pointer, source.element, start);
  } else if (auto expand = dyn_cast<memref::ExpandShapeOp>(op)) {
    view.sizes =
        getSizes(expand.getStaticOutputShape(), expand.getOutputShape());
    view.strides.assign(view.sizes.size(), 1);
    for (auto [group, innermost] :
         llvm::zip(expand.getReassociationIndices(), source.strides)) {
      Size stride = innermost;
      for (int64_t dim : llvm::reverse(group)) {
        view.strides[dim] = stride;
        stride = stride * view.sizes[dim];
      }
    }
  } else if (auto collapse = dyn_cast<memref::CollapseShapeOp>(op)) {
    for (const ReassociationIndices &group :
         collapse.getReassociationIndices()) {
      Size size = 1, stride = 1;
      for (int64_t dim : group) {
        size = size * source.sizes[dim];
        // The stride of a dimension of size 1 is arbitrary, so ignore it.
        if (source.sizes[dim] != 1)
          stride = source.strides[dim];
      }
      view.sizes.push_back(size);
      view.strides.push_back(stride);
    }
  } else {
    view = source;
  }

  auto type = cast<MemRefType>(op->getResult(0).getType());
  for (auto [size, known] : llvm::zip_equal(view.sizes, type.getShape()))
    if (ShapedType::isStatic(known))
      size = known;
  if (type.getLayout().isIdentity())
    view = View::dense(view.pointer, view.element, view.sizes);
  views[op->getResult(0)] = std::move(view);
  return true;
}

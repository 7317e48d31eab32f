//===- Views.cpp - Memrefs as pointers and strides ------------------------===//

#include "Codegen/Views.h"

#include "dtensor/Dialect/Kernel/IR/Kernel.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "llvm/ADT/TypeSwitch.h"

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
  auto type = cast<ShapedType>(memref.getType());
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

/// The address `offset` elements after the start of `view`. A private tensor
/// has none.
static Value getAddress(CodeBuilder &builder, const View &view, Value offset) {
  return view.pointer ? builder.address(view.pointer, view.element, offset)
                      : nullptr;
}

View HostValues::slice(const View &source, OffsetSizeAndStrideOpInterface op,
                       const llvm::SmallBitVector &dropped) const {
  auto offsets = getSizes(op.getStaticOffsets(), op.getOffsets());
  auto sizes = getSizes(op.getStaticSizes(), op.getSizes());
  auto steps = getSizes(op.getStaticStrides(), op.getStrides());
  View view{nullptr, source.element, {}, {}};
  Value start = builder.i64(0);
  for (auto [dim, stride] : llvm::enumerate(source.strides)) {
    start = builder.add(start, builder.i64(offsets[dim] * stride));
    if (!dropped[dim]) {
      view.sizes.push_back(sizes[dim]);
      view.strides.push_back(steps[dim] * stride);
    }
  }
  view.pointer = getAddress(builder, source, start);
  return view;
}

static View expand(const View &source, ArrayRef<ReassociationIndices> groups,
                   ArrayRef<Size> sizes) {
  View view = View::dense(source.pointer, source.element, sizes);
  for (auto [group, innermost] : llvm::zip(groups, source.strides)) {
    Size stride = innermost;
    for (int64_t dim : llvm::reverse(group)) {
      view.strides[dim] = stride;
      stride = stride * sizes[dim];
    }
  }
  return view;
}

static View collapse(const View &source,
                     ArrayRef<ReassociationIndices> groups) {
  View view{source.pointer, source.element, {}, {}};
  for (const ReassociationIndices &group : groups) {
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
  return view;
}

bool HostValues::bindView(Operation *op) {
  auto source = [&] { return getView(op->getOperand(0)); };
  std::optional<View> view =
      TypeSwitch<Operation *, std::optional<View>>(op)
          .Case([&](memref::ViewOp bytes) {
            MemRefType type = bytes.getType();
            return View::dense(
                getAddress(builder, source(), getScalar(bytes.getByteShift())),
                type.getElementType(),
                getSizes(type.getShape(), bytes.getSizes()));
          })
          .Case([&](memref::ReinterpretCastOp reshape) -> std::optional<View> {
            auto from = dyn_cast<MemRefType>(reshape.getSource().getType());
            if (!from || !from.getLayout().isIdentity() ||
                !reshape.getType().getLayout().isIdentity())
              return std::nullopt;
            return View::dense(
                source().pointer, from.getElementType(),
                getSizes(reshape.getStaticSizes(), reshape.getSizes()));
          })
          .Case([&](memref::SubViewOp part) {
            return slice(source(), part, findDroppedDims(part));
          })
          .Case([&](tensor::ExtractSliceOp part) {
            return slice(source(), part, part.getDroppedDims());
          })
          .Case<memref::ExpandShapeOp, tensor::ExpandShapeOp>([&](auto split) {
            return expand(
                source(), split.getReassociationIndices(),
                getSizes(split.getStaticOutputShape(), split.getOutputShape()));
          })
          .Case<memref::CollapseShapeOp, tensor::CollapseShapeOp>(
              [&](auto merge) {
                return collapse(source(), merge.getReassociationIndices());
              })
          .Case<memref::CastOp, tensor::CastOp>([&](auto) { return source(); })
          .Default(std::nullopt);
  auto type = view ? cast<ShapedType>(op->getResult(0).getType()) : nullptr;
  if (!type || !type.hasRank())
    return false;
  for (auto [size, known] : llvm::zip_equal(view->sizes, type.getShape()))
    if (ShapedType::isStatic(known))
      size = known;
  if (auto buffer = dyn_cast<MemRefType>(type);
      buffer && buffer.getLayout().isIdentity())
    view = View::dense(view->pointer, view->element, view->sizes);
  views[op->getResult(0)] = std::move(*view);
  return true;
}

LogicalResult HostValues::bindBody(kernel::DispatchOp dispatch) {
  auto bindLike = [&](Value tensor, Value other) {
    View view = getView(other);
    views[tensor] = std::move(view);
  };
  for (OpOperand &operand : dispatch->getOpOperands())
    bindLike(dispatch.getArgument(operand), operand.get());
  for (Operation &op : dispatch.getBody()->without_terminator()) {
    if (auto empty = dyn_cast<tensor::EmptyOp>(op)) {
      bindDense(empty, /*pointer=*/nullptr, empty.getDynamicSizes());
    } else if (auto styled = dyn_cast<DestinationStyleOpInterface>(op)) {
      for (OpResult result : op.getResults())
        bindLike(result, styled.getTiedOpOperand(result)->get());
    } else if (!bindView(&op)) {
      return op.emitOpError("cannot be in a dispatch");
    }
    if (auto inner = dyn_cast<kernel::DispatchOp>(op);
        inner && failed(bindBody(inner)))
      return failure();
  }
  return success();
}

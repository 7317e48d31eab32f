//===- LibraryOperands.cpp - Buffers as libraries take them ---------------===//

#include "Codegen/LibraryOperands.h"

#include "dtensor/Dialect/Compute/IR/LibraryOps.h"

using namespace mlir;
using namespace mlir::dtensor;

Matrices dtensor::asMatrices(const View &view) {
  ArrayRef<Size> sizes = ArrayRef(view.sizes).take_back(2);
  Size row = view.strides.end()[-2], column = view.strides.back();
  // Libraries validate even the stride of a dimension of size 1, which is never
  // used, so give it a valid one.
  if (sizes[1] == 1)
    column = 1;
  if (sizes[0] == 1)
    row = column == 1 ? sizes[1] : 1;
  return {view.pointer, view.sizes.size() == 3 ? view.strides[0] : 0, row,
          column};
}

FailureOr<SmallVector<View, 0>>
dtensor::getDescribedViews(Operation *op, function_ref<View(Value)> getView) {
  SmallVector<View, 0> views;
  for (OpOperand &operand : op->getOpOperands()) {
    View &view = views.emplace_back();
    auto type = dyn_cast<MemRefType>(operand.get().getType());
    if (!type)
      continue;
    if (!type.isLastDimUnitStride())
      return op->emitOpError("needs a last stride of 1 in ") << type;
    view = getView(operand.get());
    if (type.getRank() > 0)
      view.strides.back() = 1;
    view.sizes = compute::toDescribedOrder<Size>(operand, view.sizes);
    view.strides = compute::toDescribedOrder<Size>(operand, view.strides);
  }
  return views;
}

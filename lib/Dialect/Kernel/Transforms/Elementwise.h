//===- Elementwise.h - A generic that maps one tensor -----------*- C++ -*-===//

#ifndef DTENSOR_LIB_DIALECT_KERNEL_TRANSFORMS_ELEMENTWISE_H
#define DTENSOR_LIB_DIALECT_KERNEL_TRANSFORMS_ELEMENTWISE_H

#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace mlir::dtensor {

/// A generic that writes `element` of the elements of `inputs` all over
/// `output`. They are tensors or buffers of one shape.
inline linalg::GenericOp buildElementwise(
    ImplicitLocOpBuilder &builder, ValueRange inputs, Value output,
    function_ref<Value(ImplicitLocOpBuilder &, ValueRange)> element) {
  auto type = cast<ShapedType>(output.getType());
  SmallVector<Type> results;
  if (isa<TensorType>(type))
    results.push_back(type);
  return linalg::GenericOp::create(
      builder, results, inputs, output,
      SmallVector<AffineMap>(inputs.size() + 1,
                             builder.getMultiDimIdentityMap(type.getRank())),
      SmallVector<utils::IteratorType>(type.getRank(),
                                       utils::IteratorType::parallel),
      [&](OpBuilder &nested, Location loc, ValueRange elements) {
        ImplicitLocOpBuilder body(loc, nested);
        linalg::YieldOp::create(body, element(body, elements));
      });
}

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_DIALECT_KERNEL_TRANSFORMS_ELEMENTWISE_H

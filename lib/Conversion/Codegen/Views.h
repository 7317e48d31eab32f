//===- Views.h - Memrefs as pointers and strides ----------------*- C++ -*-===//
//
// Generated code has no memref descriptors. Each memref of the planned function
// is resolved at compile time to a pointer, sizes and strides, which are mostly
// constants.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_CODEGEN_VIEWS_H
#define DTENSOR_LIB_CONVERSION_CODEGEN_VIEWS_H

#include "Codegen/CodeBuilder.h"
#include "mlir/Interfaces/ViewLikeInterface.h"

namespace mlir::kernel {
class DispatchOp;
} // namespace mlir::kernel

namespace mlir::dtensor {

struct View {
  /// Returns a contiguous row-major view.
  static View dense(Value pointer, Type element, ArrayRef<Size> sizes);
  Size getNumElements() const;

  /// The address of the first element. Null for a dispatch's private tensor.
  Value pointer;
  Type element;
  SmallVector<Size, 4> sizes;
  SmallVector<Size, 4> strides;
};

/// Maps the values of the planned function to those of the emitted host code.
class HostValues {
public:
  explicit HostValues(CodeBuilder &builder) : builder(builder) {}

  void bindScalar(Value original, Value scalar) { scalars[original] = scalar; }
  Value getScalar(Value original) const { return scalars.lookup(original); }

  /// Binds the dense `memref`. Its `dynamicSizes` must already be bound.
  void bindDense(Value memref, Value pointer, ValueRange dynamicSizes);
  const View &getView(Value memref) const { return views.at(memref); }

  /// If `op` makes a view of a bound memref, binds its result and returns true.
  bool bindView(Operation *op);
  /// Binds every tensor in the body of `dispatch`, whose operands are bound, to
  /// the memory in which it is computed. Fails with a message on an op that
  /// cannot be there.
  LogicalResult bindBody(kernel::DispatchOp dispatch);

private:
  View slice(const View &source, OffsetSizeAndStrideOpInterface op,
             const llvm::SmallBitVector &dropped) const;
  Size getSize(Value index) const;
  SmallVector<Size> getSizes(ArrayRef<int64_t> shape,
                             ValueRange dynamicSizes) const;

  CodeBuilder &builder;
  DenseMap<Value, Value> scalars;
  DenseMap<Value, View> views;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_CODEGEN_VIEWS_H

//===- Views.h - Memrefs as pointers and strides ----------------*- C++ -*-===//
//
// Generated code has no memref descriptors. Each memref of the planned function
// is resolved while compiling, to a pointer and to sizes that are mostly
// constants.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_PROGRAM_VIEWS_H
#define DTENSOR_LIB_CONVERSION_PROGRAM_VIEWS_H

#include "Program/CodeBuilder.h"

namespace mlir::dtensor {

struct View {
  /// Row-major with no gaps.
  static View dense(Value pointer, Type element, ArrayRef<Size> sizes);
  Size getNumElements() const;

  /// The address of the first element.
  Value pointer;
  Type element;
  SmallVector<Size, 4> sizes;
  SmallVector<Size, 4> strides;
};

/// What the values of the planned function have become on the host.
class HostValues {
public:
  explicit HostValues(CodeBuilder &builder) : builder(builder) {}

  void bindScalar(Value original, Value scalar) { scalars[original] = scalar; }
  Value getScalar(Value original) const { return scalars.lookup(original); }

  /// Binds the dense `memref`, whose dynamic sizes are given as bound scalars.
  void bindDense(Value memref, Value pointer, ValueRange dynamicSizes);
  const View &getView(Value memref) const { return views.at(memref); }

  /// Binds the result of `op`, if that only reinterprets a bound memref.
  bool bindView(Operation *op);

private:
  Size getSize(Value index) const;
  SmallVector<Size> getSizes(ArrayRef<int64_t> shape,
                             ValueRange dynamicSizes) const;

  CodeBuilder &builder;
  DenseMap<Value, Value> scalars;
  DenseMap<Value, View> views;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_PROGRAM_VIEWS_H

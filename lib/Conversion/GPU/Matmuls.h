//===- Matmuls.h - Matmuls as calls into the runtime ------------*- C++ -*-===//

#ifndef DTENSOR_LIB_CONVERSION_GPU_MATMULS_H
#define DTENSOR_LIB_CONVERSION_GPU_MATMULS_H

#include "Outline/HostBuilder.h"
#include "Program/GroupedMatmul.h"
#include "dtensor/Dialect/Kernel/Transforms/Epilogue.h"

namespace mlir::dtensor {

class MatmulEmitter {
public:
  MatmulEmitter(HostBuilder &host, Manifest &manifest);

  /// The call does nothing if a size is 0. `bias` is null or has an element for
  /// each column. The result may have the operands' type.
  void emit(const Gemm &gemm, Value bias = {},
            Activation activation = Activation::None);

  /// `views` are those of the operands, with their dimensions in the order that
  /// the op's documentation describes.
  void emit(compute::GroupedMatmulOp op, ArrayRef<View> views);

private:
  void set(size_t field, const Size &value);
  void call(StringRef callee);

  HostBuilder &host;
  Manifest &manifest;
  /// The stack memory for the struct that is passed, which all calls share.
  Value argument;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_GPU_MATMULS_H

//===- CublasLt.h - Matrix products as cuBLASLt calls -----------*- C++ -*-===//
//
// The descriptors live on the stack, so a product allocates nothing and has
// nothing to destroy if a call fails.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_GPU_CUBLASLT_H
#define DTENSOR_LIB_CONVERSION_GPU_CUBLASLT_H

#include "Program/HostBuilder.h"
#include "Program/MatrixProduct.h"
#include "dtensor/Dialect/Kernel/Transforms/Epilogue.h"

namespace mlir::dtensor {

class CublasLtEmitter {
public:
  explicit CublasLtEmitter(HostBuilder &host);

  /// Enqueues `gemm` on the compute stream. Does nothing if a size is 0. `bias`
  /// is null or has an element for each column, and the result may be of
  /// halves.
  void emit(const Gemm &gemm, Value bias = {},
            Activation activation = Activation::None);

private:
  void describeOperation(const Gemm &gemm, Value bias, Activation activation);
  void describeMatrices(Value layout, const Matrices &matrices, Type element,
                        const Size &batch, Size rows, Size columns);
  /// The address of the best algorithm for what has been described, or null.
  Value chooseAlgorithm(const Gemm &gemm, Value bias);
  Value getAlignment(const Matrices &matrices, Type element, Value bias = {});
  void setAttribute(StringRef setter, Value descriptor, int32_t attribute,
                    Value value);

  HostBuilder &host;
  /// Stack memory, which all products share.
  Value operation, firstLayout, secondLayout, resultLayout, preference, choice,
      numChoices, attributeValue, alpha, beta;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_GPU_CUBLASLT_H

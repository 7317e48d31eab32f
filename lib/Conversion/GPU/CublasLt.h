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

namespace mlir::dtensor {

class CublasLtEmitter {
public:
  explicit CublasLtEmitter(HostBuilder &host);

  /// Enqueues `gemm` on the compute stream. Does nothing if a size is 0.
  void emit(const Gemm &gemm);

private:
  /// Describes matrices whose columns, of `rows` elements, are `leading` apart.
  void describe(Value layout, Type element, const Size &rows,
                const Size &columns, const Size &leading, const Size &batch,
                const Size &batchStride);
  void setAttribute(StringRef setter, Value descriptor, int32_t attribute,
                    Value value);

  HostBuilder &host;
  /// Stack memory, which all products share.
  Value operation, firstLayout, secondLayout, resultLayout, attributeValue,
      alpha, beta;
};

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_GPU_CUBLASLT_H

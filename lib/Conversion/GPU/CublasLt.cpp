//===- CublasLt.cpp - Matrix products as cuBLASLt calls -------------------===//

#include "GPU/CublasLt.h"

#include <cublasLt.h>

using namespace mlir;
using namespace mlir::dtensor;

static cudaDataType getCudaType(Type element) {
  if (element.isF16())
    return CUDA_R_16F;
  if (element.isBF16())
    return CUDA_R_16BF;
  return element.isF32() ? CUDA_R_32F : CUDA_R_64F;
}

CublasLtEmitter::CublasLtEmitter(HostBuilder &host)
    : host(host), operation(host.allocate(sizeof(cublasLtMatmulDescOpaque_t))),
      firstLayout(host.allocate(sizeof(cublasLtMatrixLayoutOpaque_t))),
      secondLayout(host.allocate(sizeof(cublasLtMatrixLayoutOpaque_t))),
      resultLayout(host.allocate(sizeof(cublasLtMatrixLayoutOpaque_t))),
      attributeValue(host.allocate(sizeof(int64_t))),
      alpha(host.allocate(sizeof(double))),
      beta(host.allocate(sizeof(double))) {}

void CublasLtEmitter::setAttribute(StringRef setter, Value descriptor,
                                   int32_t attribute, Value value) {
  host.storeAt(attributeValue, 0, value);
  host.call(setter, {descriptor, host.i32(attribute), attributeValue,
                     host.i64(value.getType().getIntOrFloatBitWidth() / 8)});
}

void CublasLtEmitter::describe(Value layout, Type element, const Size &rows,
                               const Size &columns, const Size &leading,
                               const Size &batch, const Size &batchStride) {
  host.call("cublasLtMatrixLayoutInit_internal",
            {layout, host.i64(sizeof(cublasLtMatrixLayoutOpaque_t)),
             host.i32(getCudaType(element)), host.i64(rows), host.i64(columns),
             host.i64(leading)});
  if (batch == 1)
    return;
  StringRef setter = "cublasLtMatrixLayoutSetAttribute";
  setAttribute(
      setter, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
      host.createOrFold<arith::TruncIOp>(host.getI32Type(), host.i64(batch)));
  setAttribute(setter, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
               host.i64(batchStride));
}

void CublasLtEmitter::emit(const Gemm &gemm) {
  Value work = host.i64(gemm.batch * gemm.m * gemm.n * gemm.k);
  host.onlyIf(host.less(host.i64(0), work), [&] {
    host.call("cublasLtMatmulDescInit_internal",
              {operation, host.i64(sizeof(cublasLtMatmulDescOpaque_t)),
               host.i32(gemm.resultType.isF64() ? CUBLAS_COMPUTE_64F
                                                : CUBLAS_COMPUTE_32F),
               host.i32(getCudaType(gemm.resultType))});

    // cuBLAS is column-major, so it sees a row-major matrix as its transpose,
    // and it computes c' = b' a'. A column-major operand has to be transposed.
    auto describeInput = [&](Value layout, int32_t transposition,
                             const Matrices &input, const Size &rows,
                             const Size &columns) {
      if (input.columnStride == 1)
        return describe(layout, gemm.inputType, columns, rows, input.rowStride,
                        gemm.batch, input.batchStride);
      describe(layout, gemm.inputType, rows, columns, input.columnStride,
               gemm.batch, input.batchStride);
      setAttribute("cublasLtMatmulDescSetAttribute", operation, transposition,
                   host.i32(CUBLAS_OP_T));
    };
    describeInput(firstLayout, CUBLASLT_MATMUL_DESC_TRANSA, gemm.b, gemm.k,
                  gemm.n);
    describeInput(secondLayout, CUBLASLT_MATMUL_DESC_TRANSB, gemm.a, gemm.m,
                  gemm.k);
    describe(resultLayout, gemm.resultType, gemm.n, gemm.m, gemm.c.rowStride,
             gemm.batch, gemm.c.batchStride);
    if (gemm.c.addresses)
      for (Value layout : {firstLayout, secondLayout, resultLayout})
        setAttribute("cublasLtMatrixLayoutSetAttribute", layout,
                     CUBLASLT_MATRIX_LAYOUT_BATCH_MODE,
                     host.i32(CUBLASLT_BATCH_MODE_POINTER_ARRAY));

    host.storeAt(alpha, 0, host.real(gemm.resultType, 1));
    host.storeAt(beta, 0, host.real(gemm.resultType, gemm.accumulate ? 1 : 0));
    auto data = [](const Matrices &x) {
      return x.addresses ? x.addresses : x.pointer;
    };
    host.call("cublasLtMatmul",
              {host.loadPointer(offsetof(DTensorFrame, blas)), operation, alpha,
               data(gemm.b), firstLayout, data(gemm.a), secondLayout, beta,
               data(gemm.c), resultLayout, data(gemm.c), resultLayout,
               /*algo=*/host.null(),
               host.loadPointer(offsetof(DTensorFrame, blasWorkspace)),
               host.loadField(offsetof(DTensorFrame, blasWorkspaceBytes),
                              host.getI64Type()),
               host.loadPointer(offsetof(DTensorFrame, computeStream))});
  });
}

//===- CublasLt.cpp - Matrix products as cuBLASLt calls -------------------===//

#include "GPU/CublasLt.h"

#include "dtensor/Support/ElementBytes.h"

#include <cublasLt.h>

using namespace mlir;
using namespace mlir::dtensor;

/// Tensor cores need no more. Telling of more could give replicas different
/// algorithms, and so different bits.
static constexpr int64_t maxAlignment = 16;

static Value toInteger(HostBuilder &host, Value pointer) {
  return LLVM::PtrToIntOp::create(host, host.getI64Type(), pointer);
}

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
      preference(host.allocate(sizeof(cublasLtMatmulPreferenceOpaque_t))),
      choice(host.allocate(sizeof(cublasLtMatmulHeuristicResult_t))),
      numChoices(host.allocate(sizeof(int))),
      attributeValue(host.allocate(sizeof(int64_t))),
      alpha(host.allocate(sizeof(double))),
      beta(host.allocate(sizeof(double))) {}

void CublasLtEmitter::setAttribute(StringRef setter, Value descriptor,
                                   int32_t attribute, Value value) {
  host.storeAt(attributeValue, 0, value);
  host.call(setter, {descriptor, host.i32(attribute), attributeValue,
                     host.i64(getElementBytes(value.getType()))});
}

static cublasLtEpilogue_t getEpilogue(bool hasBias, Activation activation) {
  switch (activation) {
  case Activation::None:
    return hasBias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
  case Activation::Relu:
    return hasBias ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_RELU;
  case Activation::Gelu:
    return hasBias ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
  }
  llvm_unreachable("unknown activation");
}

/// The type of alpha and beta, and that in which terms are added.
static Type getScaleType(const Gemm &gemm) {
  return CodeBuilder::getRegisterType(gemm.resultType);
}

void CublasLtEmitter::describeOperation(const Gemm &gemm, Value bias,
                                        Activation activation) {
  Value compute = host.i32(gemm.resultType.isF64() ? CUBLAS_COMPUTE_64F
                                                   : CUBLAS_COMPUTE_32F);
  if (gemm.inputType.isF32()) {
    Value allowsTf32 =
        host.loadField(offsetof(DTensorFrame, allowsTf32), host.getI64Type());
    compute = host.select(host.equal(allowsTf32, host.i64(0)), compute,
                          host.i32(CUBLAS_COMPUTE_32F_FAST_TF32));
  }
  host.call("cublasLtMatmulDescInit_internal",
            {operation, host.i64(sizeof(cublasLtMatmulDescOpaque_t)), compute,
             host.i32(getCudaType(getScaleType(gemm)))});

  auto set = [&](cublasLtMatmulDescAttributes_t attribute, Value value) {
    setAttribute("cublasLtMatmulDescSetAttribute", operation, attribute, value);
  };
  if (gemm.b.columnStride != 1)
    set(CUBLASLT_MATMUL_DESC_TRANSA, host.i32(CUBLAS_OP_T));
  if (gemm.a.columnStride != 1)
    set(CUBLASLT_MATMUL_DESC_TRANSB, host.i32(CUBLAS_OP_T));
  if (bias || activation != Activation::None)
    set(CUBLASLT_MATMUL_DESC_EPILOGUE,
        host.i32(getEpilogue(static_cast<bool>(bias), activation)));
  if (bias)
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, toInteger(host, bias));
}

void CublasLtEmitter::describeMatrices(Value layout, const Matrices &matrices,
                                       Type element, const Size &batch,
                                       Size rows, Size columns) {
  Size leading = matrices.columnStride;
  if (leading == 1) {
    leading = matrices.rowStride;
    std::swap(rows, columns);
  }
  // The stride of what turns out to be one column may be anything, but cuBLASLt
  // checks it all the same.
  Value stride = host.select(host.equal(host.i64(columns), host.i64(1)),
                             host.i64(rows), host.i64(leading));
  host.call("cublasLtMatrixLayoutInit_internal",
            {layout, host.i64(sizeof(cublasLtMatrixLayoutOpaque_t)),
             host.i32(getCudaType(element)), host.i64(rows), host.i64(columns),
             stride});
  if (batch == 1 && !matrices.addresses)
    return;
  auto set = [&](cublasLtMatrixLayoutAttribute_t attribute, Value value) {
    setAttribute("cublasLtMatrixLayoutSetAttribute", layout, attribute, value);
  };
  set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
      host.createOrFold<arith::TruncIOp>(host.getI32Type(), host.i64(batch)));
  if (matrices.addresses)
    set(CUBLASLT_MATRIX_LAYOUT_BATCH_MODE,
        host.i32(CUBLASLT_BATCH_MODE_POINTER_ARRAY));
  else
    set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
        host.i64(matrices.batchStride));
}

Value CublasLtEmitter::getAlignment(const Matrices &matrices, Type element,
                                    Value bias) {
  Value bits =
      host.either(toInteger(host, matrices.pointer), host.i64(maxAlignment));
  bits = host.either(bits,
                     host.i64(matrices.batchStride * getElementBytes(element)));
  if (bias)
    bits = host.either(bits, toInteger(host, bias));
  Value lowest = host.both(bits, host.sub(host.i64(0), bits));
  return arith::TruncIOp::create(host, host.getI32Type(), lowest);
}

// Left to itself, the library would take every buffer to be aligned to 256
// bytes, use no scratch memory, and might add up parts of a sum as halves.
Value CublasLtEmitter::chooseAlgorithm(const Gemm &gemm, Value bias) {
  host.call("cublasLtMatmulPreferenceInit_internal",
            {preference, host.i64(sizeof(cublasLtMatmulPreferenceOpaque_t))});
  auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, Value value) {
    setAttribute("cublasLtMatmulPreferenceSetAttribute", preference, attribute,
                 value);
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
      host.loadField(offsetof(DTensorFrame, blasWorkspaceBytes),
                     host.getI64Type()));
  if (gemm.resultType != getScaleType(gemm))
    set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
        host.i32(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
      getAlignment(gemm.b, gemm.inputType));
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
      getAlignment(gemm.a, gemm.inputType));
  Value resultAlignment = getAlignment(gemm.c, gemm.resultType, bias);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, resultAlignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, resultAlignment);

  host.call("cublasLtMatmulAlgoGetHeuristic",
            {host.loadPointer(offsetof(DTensorFrame, blas)), operation,
             firstLayout, secondLayout, resultLayout, resultLayout, preference,
             /*requestedAlgoCount=*/host.i32(1), choice, numChoices});
  static_assert(offsetof(cublasLtMatmulHeuristicResult_t, algo) == 0);
  Value isNone =
      host.equal(host.load(numChoices, host.getI32Type()), host.i32(0));
  return LLVM::SelectOp::create(host, isNone, host.null(), choice);
}

// cuBLAS is column-major, so it sees a row-major matrix as its transpose, and
// it computes c' = b' a'. A column-major operand has to be transposed.
void CublasLtEmitter::emit(const Gemm &gemm, Value bias,
                           Activation activation) {
  Value least = host.min(host.min(host.i64(gemm.batch), host.i64(gemm.m)),
                         host.min(host.i64(gemm.n), host.i64(gemm.k)));
  host.onlyIf(host.less(host.i64(0), least), [&] {
    describeOperation(gemm, bias, activation);
    describeMatrices(firstLayout, gemm.b, gemm.inputType, gemm.batch, gemm.k,
                     gemm.n);
    describeMatrices(secondLayout, gemm.a, gemm.inputType, gemm.batch, gemm.m,
                     gemm.k);
    describeMatrices(resultLayout, gemm.c, gemm.resultType, gemm.batch, gemm.m,
                     gemm.n);
    Value algorithm = chooseAlgorithm(gemm, bias);

    Type scale = getScaleType(gemm);
    host.storeAt(alpha, 0, host.real(scale, 1));
    host.storeAt(beta, 0, host.real(scale, gemm.accumulate ? 1 : 0));
    auto data = [](const Matrices &matrices) {
      return matrices.addresses ? matrices.addresses : matrices.pointer;
    };
    host.call("cublasLtMatmul",
              {host.loadPointer(offsetof(DTensorFrame, blas)), operation, alpha,
               data(gemm.b), firstLayout, data(gemm.a), secondLayout, beta,
               data(gemm.c), resultLayout, data(gemm.c), resultLayout,
               algorithm,
               host.loadPointer(offsetof(DTensorFrame, blasWorkspace)),
               host.loadField(offsetof(DTensorFrame, blasWorkspaceBytes),
                              host.getI64Type()),
               host.loadPointer(offsetof(DTensorFrame, computeStream))});
  });
}

//===- Matmul.cpp - Matmuls through cuBLASLt ------------------------------===//
//
// cuBLAS is column-major, so it sees a row-major matrix as its transpose. For c
// = a b it is therefore asked for c^T = b^T a^T, and it is the column-major
// operands that need CUBLAS_OP_T.
//
//===----------------------------------------------------------------------===//

#include "CUDA/Libraries/Matmul.h"

using namespace dtensor::runtime;

/// The most alignment that cuBLASLt is told of; tensor cores need no more. With
/// more, replicas whose addresses differ could get different algorithms, and so
/// different bits.
static constexpr uintptr_t maxAlignment = 16;
/// The cache of algorithms is cleared at this size, so that shapes that never
/// repeat cannot fill the memory.
static constexpr size_t maxAlgorithms = 1 << 14;

static cudaDataType getCudaType(int64_t type) {
  if (type == DTENSOR_F16)
    return CUDA_R_16F;
  if (type == DTENSOR_BF16)
    return CUDA_R_16BF;
  return type == DTENSOR_F32 ? CUDA_R_32F : CUDA_R_64F;
}

static cublasLtEpilogue_t getEpilogue(const DTensorMatmul &call) {
  if (call.activation == DTENSOR_RELU)
    return call.bias ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_RELU;
  if (call.activation == DTENSOR_GELU)
    return call.bias ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
  return call.bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
}

template <typename Setter, typename Descriptor, typename Attribute, typename T>
static void set(const Setter &setter, Descriptor &descriptor,
                Attribute attribute, T value) {
  setter(&descriptor, attribute, static_cast<const void *>(&value), sizeof(T));
}

namespace {
/// cuBLASLt's descriptors for one matmul. They are initialized in place, so a
/// matmul allocates nothing.
struct Descriptors {
  Descriptors(const DTensorMatmul &call, bool allowsTf32, bool hasAddresses) {
    const DTensorGemm &gemm = call.gemm;
    bool isF64 = gemm.elementType == DTENSOR_F64;
    cublasComputeType_t compute =
        isF64 ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F;
    if (gemm.elementType == DTENSOR_F32 && allowsTf32)
      compute = CUBLAS_COMPUTE_32F_FAST_TF32;
    cuda::cublasLtMatmulDescInit_internal(&operation, sizeof(operation),
                                          compute,
                                          isF64 ? CUDA_R_64F : CUDA_R_32F);
    const auto &setter = cuda::cublasLtMatmulDescSetAttribute;
    if (gemm.b.columnStride != 1)
      set(setter, operation, CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    if (gemm.a.columnStride != 1)
      set(setter, operation, CUBLASLT_MATMUL_DESC_TRANSB, CUBLAS_OP_T);
    if (call.bias || call.activation != DTENSOR_NO_ACTIVATION)
      set(setter, operation, CUBLASLT_MATMUL_DESC_EPILOGUE, getEpilogue(call));
    if (call.bias)
      set(setter, operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, call.bias);
    describe(first, gemm.b, gemm.elementType, gemm.batch, gemm.k, gemm.n);
    describe(second, gemm.a, gemm.elementType, gemm.batch, gemm.m, gemm.k);
    describe(result, gemm.c, call.resultType, gemm.batch, gemm.m, gemm.n);
    if (hasAddresses)
      for (cublasLtMatrixLayoutOpaque_t *layout : {&first, &second, &result})
        set(cuda::cublasLtMatrixLayoutSetAttribute, *layout,
            CUBLASLT_MATRIX_LAYOUT_BATCH_MODE,
            CUBLASLT_BATCH_MODE_POINTER_ARRAY);
  }

  static void describe(cublasLtMatrixLayoutOpaque_t &layout,
                       const DTensorMatrices &matrices, int64_t type,
                       int64_t batch, int64_t rows, int64_t columns) {
    int64_t leading = matrices.columnStride;
    if (leading == 1) {
      leading = matrices.rowStride;
      std::swap(rows, columns);
    }
    // A matrix of one column may come with any stride, but cuBLASLt requires a
    // leading dimension of at least its rows.
    cuda::cublasLtMatrixLayoutInit_internal(&layout, sizeof(layout),
                                            getCudaType(type), rows, columns,
                                            columns == 1 ? rows : leading);
    if (batch == 1)
      return;
    const auto &setter = cuda::cublasLtMatrixLayoutSetAttribute;
    set(setter, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
        static_cast<int32_t>(batch));
    set(setter, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
        matrices.batchStride);
  }

  cublasLtMatmulDescOpaque_t operation;
  cublasLtMatrixLayoutOpaque_t first, second, result;
};
} // namespace

static void replaceByAlignment(DTensorMatrices &matrices, int64_t type,
                               const void *bias = nullptr) {
  uintptr_t bits = reinterpret_cast<uintptr_t>(matrices.data) | maxAlignment |
                   reinterpret_cast<uintptr_t>(bias) |
                   matrices.batchStride * getFloatBytes(type);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  matrices.data = reinterpret_cast<void *>(bits & -bits);
}

// Left to itself, the library would take every buffer to be aligned to 256
// bytes, use no scratch memory, and might add up parts of a sum in 16 bits.
std::optional<cublasLtMatmulAlgo_t>
MatmulCall::choose(const MatmulShape &shape) const {
  cublasLtMatmulPreferenceOpaque_t preference;
  cuda::cublasLtMatmulPreferenceInit_internal(&preference, sizeof(preference));
  auto prefer = [&](cublasLtMatmulPreferenceAttributes_t what, auto value) {
    set(cuda::cublasLtMatmulPreferenceSetAttribute, preference, what, value);
  };
  auto alignment = [](const DTensorMatrices &matrices) {
    return static_cast<uint32_t>(reinterpret_cast<uintptr_t>(matrices.data));
  };
  const DTensorGemm &gemm = shape.call.gemm;
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspaceBytes);
  if (getFloatBytes(call.resultType) == 2)
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
           CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(gemm.b));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(gemm.a));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(gemm.c));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(gemm.c));

  DTensorMatmul asked = call;
  asked.gemm.m = gemm.m;
  Descriptors d(asked, allowsTf32, addresses);
  cublasLtMatmulHeuristicResult_t choice;
  int count = 0;
  cuda::cublasLtMatmulAlgoGetHeuristic.unless(
      CUBLAS_STATUS_NOT_SUPPORTED, libraries->getBlas(), &d.operation, &d.first,
      &d.second, &d.result, &d.result, &preference, 1, &choice, &count);
  return count > 0 ? std::optional(choice.algo) : std::nullopt;
}

bool MatmulCall::tryAs(int64_t rows, cudaStream_t stream) const {
  MatmulShape shape{call, allowsTf32, workspaceBytes, addresses != nullptr};
  DTensorGemm &key = shape.call.gemm;
  key.m = rows;
  replaceByAlignment(key.a, key.elementType);
  replaceByAlignment(key.b, key.elementType);
  replaceByAlignment(key.c, call.resultType, call.bias);
  shape.call.bias = call.bias ? key.c.data : nullptr;
  if (libraries->algorithms.size() >= maxAlgorithms)
    libraries->algorithms.clear();
  const std::optional<cublasLtMatmulAlgo_t> &algorithm =
      libraries->algorithms.getOrMake(shape, [&] { return choose(shape); });
  if (!algorithm)
    return false;

  const DTensorGemm &gemm = call.gemm;
  auto getScalar = [&](bool isOne) -> const void * {
    static constexpr double wide[] = {0, 1};
    static constexpr float narrow[] = {0, 1};
    if (gemm.elementType == DTENSOR_F64)
      return &wide[isOne];
    return &narrow[isOne];
  };
  auto locate = [&](const DTensorMatrices &matrices, int64_t operand) {
    return addresses ? static_cast<void *>(addresses + operand * gemm.batch)
                     : matrices.data;
  };
  void *c = locate(gemm.c, 2);
  Descriptors d(call, allowsTf32, addresses);
  return cuda::cublasLtMatmul.unless(
      CUBLAS_STATUS_NOT_SUPPORTED, libraries->getBlas(), &d.operation,
      getScalar(true), locate(gemm.b, 1), &d.first, locate(gemm.a, 0),
      &d.second, getScalar(gemm.accumulate != 0), c, &d.result, c, &d.result,
      &*algorithm, workspace, workspaceBytes, stream);
}

bool MatmulCall::tryLibrary(cudaStream_t stream) const {
  const DTensorGemm &gemm = call.gemm;
  if (gemm.k == 0 || std::max({gemm.batch, gemm.m, gemm.n, gemm.k}) > INT32_MAX)
    return false;
  // Similar numbers of rows share an algorithm, so that a changing length
  // seldom runs the heuristic. That works only if no stride depends on the
  // rows.
  if (call.hasSymbolicRows && (gemm.batch == 1 || addresses) &&
      gemm.a.columnStride == 1)
    if (int64_t rows = roundUpCoarsely(gemm.m, 4);
        rows != gemm.m && tryAs(rows, stream))
      return true;
  return tryAs(gemm.m, stream);
}

void MatmulCall::issue(Words, cudaStream_t stream) const {
  const DTensorGemm &gemm = call.gemm;
  if (std::min({gemm.batch, gemm.m, gemm.n}) == 0 || tryLibrary(stream))
    return;
  auto [parameter, blocks] = describeOwnMatmul(call, {}, gemm.m);
  KernelLaunch{
      libraries->getKernel(forType(Kernel::Multiply, gemm.elementType)),
      std::min(blocks, maxBlocks), kernels::blockThreads}
      .issue(asWords(parameter), stream);
}

std::pair<kernels::Matmul, int64_t>
dtensor::runtime::describeOwnMatmul(const DTensorMatmul &call,
                                    const kernels::GroupTable &table,
                                    int64_t typicalRows) {
  int64_t slices = ceilDiv(typicalRows, kernels::tileSize);
  return {{call, table, slices},
          call.gemm.batch * slices * ceilDiv(call.gemm.n, kernels::tileSize)};
}

MatmulCall MatmulCall::forQueue(const Queue &queue, const DTensorMatmul &call) {
  const DTensorFrame &frame = queue.getFrame();
  return {&queue.getLibraries(), call, frame.allowsTf32,
          static_cast<std::byte *>(frame.blasWorkspace),
          static_cast<int64_t>(frame.blasWorkspaceBytes)};
}

void dtensor::runtime::multiply(Queue &queue, const DTensorMatmul &call) {
  queue.push(MatmulCall::forQueue(queue, call));
}

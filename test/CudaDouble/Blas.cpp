//===- Blas.cpp - cuBLASLt's matmuls --------------------------------------===//
//
// Plain loops, which share no code with the CPU target's matmuls.
//
//===----------------------------------------------------------------------===//

#include "Elements.h"
#include "Streams.h"

#include <cublasLt.h>

#include <array>
#include <cstring>
#include <numbers>
#include <span>

using namespace cuda_double;

static constexpr int invalid = CUBLAS_STATUS_INVALID_VALUE;
static constexpr int unsupported = CUBLAS_STATUS_NOT_SUPPORTED;

// NOLINTNEXTLINE(readability-identifier-naming): the header declares it.
struct cublasLtContext {};

namespace {

// What the double keeps in the caller's opaque descriptors. `tag` shows that
// one has been initialized.

struct Layout {
  static constexpr uint32_t ownTag = 0x1a7007;
  uint32_t tag;
  cudaDataType type;
  int64_t rows, columns, leading;
  int32_t batch = 1;
  uint32_t batchMode = CUBLASLT_BATCH_MODE_STRIDED;
  int64_t batchStride = 0;
};

struct Operation {
  static constexpr uint32_t ownTag = 0x09e7a7;
  uint32_t tag;
  cublasComputeType_t compute;
  cudaDataType scale;
  int32_t transposeA = CUBLAS_OP_N, transposeB = CUBLAS_OP_N;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void *bias = nullptr;
};

/// The caller's limits on an algorithm. The double's algorithms are just copies
/// of these, so that a matmul can be checked against what was promised.
struct Preference {
  static constexpr uint32_t ownTag = 0x97efe7;
  uint32_t tag;
  uint32_t reductionSchemes = CUBLASLT_REDUCTION_SCHEME_MASK;
  uint64_t workspaceBytes = 0;
  /// The alignments of A, B, C and D, in bytes.
  std::array<uint32_t, 4> alignments = {256, 256, 256, 256};
};

/// A column-major batch.
struct Operand {
  Layout layout;
  const void *data;
  uint32_t alignment;
};

struct Matmul {
  Operation operation;
  Operand a, b, c, d;
  double alpha, beta;
  void *workspace;
  size_t workspaceBytes;
};

} // namespace

template <typename T, typename Opaque>
static void initialize(Opaque *opaque, size_t size, const T &contents) {
  static_assert(sizeof(T) <= sizeof(Opaque));
  require(opaque && size == sizeof(Opaque), invalid,
          "a descriptor is null or has the wrong size");
  std::memcpy(opaque, &contents, sizeof(T));
}

template <typename T>
static T read(const void *opaque) {
  require(opaque, invalid, "a descriptor is null");
  T contents;
  std::memcpy(&contents, opaque, sizeof(T));
  require(contents.tag == T::ownTag, invalid, "a descriptor is uninitialized");
  return contents;
}

template <typename T>
static void assign(T &attribute, const void *value, size_t bytes) {
  require(value && bytes == sizeof(T), invalid, "an attribute takes ",
          sizeof(T), " bytes, not ", bytes);
  std::memcpy(static_cast<void *>(&attribute), value, bytes);
}

/// The rows and columns of op(X).
static std::pair<int64_t, int64_t> getShape(const Layout &layout,
                                            int32_t transposition) {
  require(transposition == CUBLAS_OP_N || transposition == CUBLAS_OP_T, invalid,
          "there is no operation ", transposition);
  if (transposition == CUBLAS_OP_T)
    return {layout.columns, layout.rows};
  return {layout.rows, layout.columns};
}

static void checkTypes(const Operation &operation, cudaDataType input,
                       cudaDataType output) {
  bool isNarrow = input == CUDA_R_16F || input == CUDA_R_16BF;
  cudaDataType wide = input == CUDA_R_64F ? CUDA_R_64F : CUDA_R_32F;
  bool computes =
      input == CUDA_R_64F
          ? operation.compute == CUBLAS_COMPUTE_64F
          : operation.compute == CUBLAS_COMPUTE_32F ||
                (operation.compute == CUBLAS_COMPUTE_32F_FAST_TF32 &&
                 !isNarrow);
  require(computes && operation.scale == wide &&
              (output == input || output == wide),
          unsupported, "no matmul takes type ", input, " to type ", output,
          " with compute type ", operation.compute, " and scale type ",
          operation.scale);
}

static void checkDescriptors(const Operation &operation, const Layout &a,
                             const Layout &b, const Layout &c,
                             const Layout &d) {
  for (const Layout *each : {&a, &b, &c, &d}) {
    require(each->rows > 0 && each->columns > 0 && each->batch > 0 &&
                std::max(each->columns, each->leading) <= INT32_MAX,
            invalid, "there cannot be ", each->batch, " matrices of ",
            each->rows, " x ", each->columns);
    require(each->leading >= each->rows, invalid, "a leading dimension of ",
            each->leading, " is less than the ", each->rows, " rows");
    require(each->batch == d.batch && each->batchMode == d.batchMode, invalid,
            "the matrices are batched differently");
  }
  auto [m, k] = getShape(a, operation.transposeA);
  auto [depth, n] = getShape(b, operation.transposeB);
  require(k == depth && c.rows == m && d.rows == m && c.columns == n &&
              d.columns == n,
          invalid, "the shapes do not agree: ", m, " x ", k, " by ", depth,
          " x ", n, " into ", d.rows, " x ", d.columns);
  require(a.type == b.type && c.type == d.type, unsupported,
          "A and B, and C and D, must have the same types");
  checkTypes(operation, a.type, d.type);

  bool isStrided = d.batchMode == CUBLASLT_BATCH_MODE_STRIDED;
  require(!isStrided || d.batch == 1 || d.batchStride != 0, invalid,
          "the results of a batch overlap");
  uint32_t activation = operation.epilogue & ~CUBLASLT_EPILOGUE_BIAS;
  require(operation.epilogue == CUBLASLT_EPILOGUE_DEFAULT ||
              (isStrided && (operation.epilogue == CUBLASLT_EPILOGUE_BIAS ||
                             activation == CUBLASLT_EPILOGUE_RELU ||
                             activation == CUBLASLT_EPILOGUE_GELU)),
          unsupported, "this matmul cannot have epilogue ", operation.epilogue);
}

static void checkAligned(const void *data, size_t alignment, int status) {
  require(data && reinterpret_cast<uintptr_t>(data) % alignment == 0, status,
          "cublasLtMatmul needs ", data, " to be memory aligned to ",
          alignment);
}

/// The memory that the `index`th matrix spans.
static Range locate(const Operand &operand, int64_t index, bool isWrite,
                    Footprint &footprint) {
  const Layout &layout = operand.layout;
  size_t element = sizeOf(layout.type);
  const void *data = static_cast<const char *>(operand.data) +
                     index * layout.batchStride * element;
  if (layout.batchMode == CUBLASLT_BATCH_MODE_POINTER_ARRAY) {
    const void *const *slot =
        static_cast<const void *const *>(operand.data) + index;
    footprint.add({static_cast<const void *>(slot), sizeof(void *)}, false,
                  "cublasLtMatmul");
    data = *slot;
    checkAligned(data, operand.alignment, cudaErrorMisalignedAddress);
  }
  Range range(data,
              ((layout.columns - 1) * layout.leading + layout.rows) * element);
  footprint.add(range, isWrite, "cublasLtMatmul");
  return range;
}

/// op(X), dense and column-major.
template <typename Real>
static std::vector<Real> load(const Layout &layout, Range range,
                              int32_t transposition = CUBLAS_OP_N) {
  std::vector<Real> values(layout.rows * layout.columns);
  withType(layout.type, [&]<typename T>(T) {
    const auto *data = range.as<const T>();
    for (int64_t j = 0; j < layout.columns; ++j)
      for (int64_t i = 0; i < layout.rows; ++i)
        values[transposition == CUBLAS_OP_T ? i * layout.columns + j
                                            : j * layout.rows + i] =
            static_cast<dtensor::runtime::Wide<T>>(
                data[j * layout.leading + i]);
  });
  return values;
}

static void roundToTf32(std::span<float> values) {
  for (float &value : values)
    if (std::isfinite(value))
      value = std::bit_cast<float>((std::bit_cast<uint32_t>(value) + 0x1000) &
                                   ~0x1fffU);
}

template <typename Real>
static Real activate(uint32_t epilogue, Real x) {
  if (epilogue & CUBLASLT_EPILOGUE_RELU)
    return std::fmax(x, Real{0});
  if (!(epilogue & CUBLASLT_EPILOGUE_GELU))
    return x;
  double scale = std::sqrt(2 / std::numbers::pi);
  return x / 2 * (1 + std::tanh(scale * (x + 0.044715 * x * x * x)));
}

template <typename Real>
static void multiply(const Matmul &matmul, int64_t index,
                     Footprint &footprint) {
  const Operation &operation = matmul.operation;
  const Layout &result = matmul.d.layout;
  Range target = locate(matmul.d, index, true, footprint);
  auto loadInput = [&](const Operand &operand, int32_t transposition) {
    Range range = locate(operand, index, false, footprint);
    // Matrices whose leading dimension leaves gaps may interleave without
    // overlapping, so overlapping ranges prove nothing for them.
    require(!range.overlaps(target) || result.leading > result.rows ||
                operand.layout.leading > operand.layout.rows,
            cudaErrorLaunchFailure, "cublasLtMatmul's D overlaps A or B");
    std::vector<Real> values = load<Real>(operand.layout, range, transposition);
    if constexpr (std::is_same_v<Real, float>)
      if (operation.compute == CUBLAS_COMPUTE_32F_FAST_TF32)
        roundToTf32(values);
    return values;
  };
  std::vector<Real> a = loadInput(matmul.a, operation.transposeA),
                    b = loadInput(matmul.b, operation.transposeB), c, bias;
  int64_t m = result.rows, k = std::ssize(a) / m;
  if (matmul.beta != 0)
    c = load<Real>(matmul.c.layout, locate(matmul.c, index, false, footprint));
  if (operation.epilogue & CUBLASLT_EPILOGUE_BIAS) {
    Operand vector{{0, result.type, m, 1, m}, operation.bias, 1};
    bias = load<Real>(vector.layout, locate(vector, 0, false, footprint));
  }

  for (int64_t j = 0; j < result.columns; ++j) {
    std::vector<Real> sums(m);
    for (int64_t l = 0; l < k; ++l)
      for (int64_t i = 0; i < m; ++i)
        sums[i] += a[l * m + i] * b[j * k + l];
    withType(result.type, [&]<typename T>(T) {
      T *column = target.as<T>() + j * result.leading;
      for (int64_t i = 0; i < m; ++i) {
        Real x = matmul.alpha * sums[i];
        x += c.empty() ? 0 : matmul.beta * c[j * m + i];
        x += bias.empty() ? 0 : bias[i];
        column[i] = static_cast<T>(activate(operation.epilogue, x));
      }
    });
  }
}

static void run(const Matmul &matmul, Footprint &footprint) {
  footprint.add({matmul.workspace, matmul.workspaceBytes}, true,
                "cublasLtMatmul");
  std::memset(matmul.workspace, 0xff,
              std::min<size_t>(matmul.workspaceBytes, 4096));
  for (int64_t index = 0; index < matmul.d.layout.batch; ++index)
    if (matmul.operation.scale == CUDA_R_64F)
      multiply<double>(matmul, index, footprint);
    else
      multiply<float>(matmul, index, footprint);
}

size_t cublasLtGetVersion() { return CUBLAS_VERSION; }

const char *cublasLtGetStatusString(cublasStatus_t) {
  return lastRefusal.c_str();
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) {
  CUDA_DOUBLE_SERVE(cublasStatus_t, {
    checkSafeDuringCapture();
    *handle = getHandles<cublasLtContext>().create();
  });
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  CUDA_DOUBLE_SERVE(cublasStatus_t, {
    getHandles<cublasLtContext>().destroy(handle, invalid);
  });
}

cublasStatus_t cublasLtMatrixLayoutInit_internal(cublasLtMatrixLayout_t layout,
                                                 size_t size, cudaDataType type,
                                                 uint64_t rows,
                                                 uint64_t columns,
                                                 int64_t leading) {
  CUDA_DOUBLE_SERVE(cublasStatus_t, {
    initialize(layout, size,
               Layout{Layout::ownTag, type, static_cast<int64_t>(rows),
                      static_cast<int64_t>(columns), leading});
  });
}

cublasStatus_t
cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t opaque,
                                 cublasLtMatrixLayoutAttribute_t attribute,
                                 const void *value, size_t bytes) {
  CUDA_DOUBLE_SERVE(cublasStatus_t, {
    auto layout = read<Layout>(opaque);
    if (attribute == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT)
      assign(layout.batch, value, bytes);
    else if (attribute == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET)
      assign(layout.batchStride, value, bytes);
    else if (attribute == CUBLASLT_MATRIX_LAYOUT_BATCH_MODE)
      assign(layout.batchMode, value, bytes);
    else
      refuse(unsupported, "the double has no layout attribute ", attribute);
    initialize(opaque, sizeof(*opaque), layout);
  });
}

cublasStatus_t cublasLtMatmulDescInit_internal(cublasLtMatmulDesc_t operation,
                                               size_t size,
                                               cublasComputeType_t compute,
                                               cudaDataType_t scale) {
  CUDA_DOUBLE_SERVE(cublasStatus_t, {
    initialize(operation, size, Operation{Operation::ownTag, compute, scale});
  });
}

cublasStatus_t
cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t opaque,
                               cublasLtMatmulDescAttributes_t attribute,
                               const void *value, size_t bytes) {
  CUDA_DOUBLE_SERVE(cublasStatus_t, {
    auto operation = read<Operation>(opaque);
    if (attribute == CUBLASLT_MATMUL_DESC_TRANSA)
      assign(operation.transposeA, value, bytes);
    else if (attribute == CUBLASLT_MATMUL_DESC_TRANSB)
      assign(operation.transposeB, value, bytes);
    else if (attribute == CUBLASLT_MATMUL_DESC_EPILOGUE)
      assign(operation.epilogue, value, bytes);
    else if (attribute == CUBLASLT_MATMUL_DESC_BIAS_POINTER)
      assign(operation.bias, value, bytes);
    else
      refuse(unsupported, "the double has no matmul attribute ", attribute);
    initialize(opaque, sizeof(*opaque), operation);
  });
}

cublasStatus_t
cublasLtMatmulPreferenceInit_internal(cublasLtMatmulPreference_t preference,
                                      size_t size) {
  CUDA_DOUBLE_SERVE(cublasStatus_t, {
    initialize(preference, size, Preference{Preference::ownTag});
  });
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(
    cublasLtMatmulPreference_t opaque,
    cublasLtMatmulPreferenceAttributes_t attribute, const void *value,
    size_t bytes) {
  CUDA_DOUBLE_SERVE(cublasStatus_t, {
    auto preference = read<Preference>(opaque);
    size_t operand = attribute - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES;
    if (attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES)
      assign(preference.workspaceBytes, value, bytes);
    else if (attribute == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK)
      assign(preference.reductionSchemes, value, bytes);
    else if (operand < preference.alignments.size())
      assign(preference.alignments[operand], value, bytes);
    else
      refuse(unsupported, "the double has no preference ", attribute);
    require(std::ranges::all_of(preference.alignments,
                                std::has_single_bit<uint32_t>),
            invalid, "an alignment must be a power of two");
    initialize(opaque, sizeof(*opaque), preference);
  });
}

/// Chooses an algorithm that uses all that the preference allows.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
    cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
    cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
    cublasLtMatmulPreference_t opaque, int requested,
    cublasLtMatmulHeuristicResult_t results[], int *count) {
  CUDA_DOUBLE_SERVE(cublasStatus_t, {
    getHandles<cublasLtContext>().get(handle, CUBLAS_STATUS_NOT_INITIALIZED);
    require(requested > 0, invalid, "no algorithm is asked for");
    checkDescriptors(read<Operation>(operation), read<Layout>(a),
                     read<Layout>(b), read<Layout>(c), read<Layout>(d));
    auto preference = read<Preference>(opaque);
    results[0] = {};
    results[0].workspaceSize = preference.workspaceBytes;
    initialize(&results[0].algo, sizeof(results[0].algo), preference);
    *count = getSetting("CUDA_DOUBLE_NO_ALGORITHM", 0) ? 0 : 1;
  });
}

cublasStatus_t
cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t opaque,
               const void *alpha, const void *a, cublasLtMatrixLayout_t aLayout,
               const void *b, cublasLtMatrixLayout_t bLayout, const void *beta,
               const void *c, cublasLtMatrixLayout_t cLayout, void *d,
               cublasLtMatrixLayout_t dLayout,
               const cublasLtMatmulAlgo_t *algorithm, void *workspace,
               size_t workspaceBytes, cudaStream_t stream) {
  CUDA_DOUBLE_SERVE(cublasStatus_t, {
    getHandles<cublasLtContext>().get(handle, CUBLAS_STATUS_NOT_INITIALIZED);
    auto operation = read<Operation>(opaque);
    Preference promised = algorithm ? read<Preference>(algorithm)
                                    : Preference{.tag = 0, .alignments = {}};
    auto describe = [&](size_t index, const void *data, const void *opaque) {
      auto layout = read<Layout>(opaque);
      uint32_t alignment =
          std::max<uint32_t>(promised.alignments[index], sizeOf(layout.type));
      bool isStrided = layout.batchMode == CUBLASLT_BATCH_MODE_STRIDED;
      checkAligned(data, isStrided ? alignment : sizeof(void *), invalid);
      return Operand{layout, data, alignment};
    };
    auto getScalar = [&](const void *scalar) {
      require(scalar, invalid, "alpha or beta is null");
      return operation.scale == CUDA_R_64F
                 ? *static_cast<const double *>(scalar)
                 : *static_cast<const float *>(scalar);
    };
    Matmul matmul{operation,
                  describe(0, a, aLayout),
                  describe(1, b, bLayout),
                  describe(2, c, cLayout),
                  describe(3, d, dLayout),
                  getScalar(alpha),
                  getScalar(beta),
                  workspace,
                  workspaceBytes};
    const Layout &in = matmul.c.layout, &out = matmul.d.layout;
    checkDescriptors(operation, matmul.a.layout, matmul.b.layout, in, out);
    require(c != d || (in.leading == out.leading &&
                       in.batchStride == out.batchStride),
            invalid, "C and D are the same memory in different layouts");
    require(workspaceBytes >= promised.workspaceBytes, invalid,
            "the algorithm needs more workspace than ", workspaceBytes);
    if (workspaceBytes > 0)
      checkAligned(workspace, 256, invalid);
    if (operation.epilogue & CUBLASLT_EPILOGUE_BIAS)
      checkAligned(operation.bias, sizeOf(out.type), invalid);
    auto start = [=](Footprint &footprint) {
      run(matmul, footprint);
      return nullptr;
    };
    // cuBLASLt may launch its kernels early. They then wait before any access.
    submit(stream, {.name = "cublasLtMatmul",
                    .start = start,
                    .overlap = Work::Overlap::StartsEarly});
  });
}

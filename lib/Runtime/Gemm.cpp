//===- Gemm.cpp - Matrix products on the CPU ------------------------------===//

#include "Gemm.h"

#include "DotProducts.h"
#include "Error.h"
#include "Simd.h"

#include <dnnl.h>
#include <dnnl_debug.h>

#include <vector>

using namespace dtensor::runtime;

namespace {
template <typename T>
struct Matrix {
  Matrix transposed() const {
    return {data, columns, rows, columnStride, rowStride};
  }
  Matrix sliceColumns(int64_t begin, int64_t limit) const {
    return {data + begin * columnStride, rows, std::min(limit, columns - begin),
            rowStride, columnStride};
  }
  bool isRowMajor() const {
    return (columnStride == 1 || columns == 1) &&
           (rowStride >= columns || rows == 1);
  }
  /// The stride of a dimension of extent 1 is arbitrary, but BLAS checks it.
  Rows<const T> asRows() const {
    return {data, rows == 1 ? columns : rowStride};
  }

  const T *data;
  int64_t rows, columns, rowStride, columnStride;
};
} // namespace

/// A dense row-major copy of `matrix` in its wide type.
template <typename T>
static Matrix<Wide<T>> widen(const Matrix<T> &matrix,
                             std::vector<Wide<T>> &storage) {
  storage.resize(matrix.rows * matrix.columns);
  withWidestVectors([&]<int>() DTENSOR_INLINE {
    Wide<T> *to = storage.data();
    for (int64_t i = 0; i < matrix.rows; ++i)
      for (int64_t j = 0; j < matrix.columns; ++j)
        *to++ = static_cast<Wide<T>>(
            matrix.data[i * matrix.rowStride + j * matrix.columnStride]);
  });
  return {storage.data(), matrix.rows, matrix.columns, matrix.columns, 1};
}

/// `matrix` in its wide type with contiguous rows, copied only if need be.
template <typename T>
static Matrix<Wide<T>> toRowMajor(const Matrix<T> &matrix,
                                  std::vector<Wide<T>> &storage) {
  if constexpr (std::is_same_v<T, Wide<T>>)
    if (matrix.isRowMajor())
      return matrix;
  return widen(matrix, storage);
}

/// `matrix` in f32, in the order in which it is stored.
template <typename T>
static Matrix<float> toFloat(const Matrix<T> &matrix,
                             std::vector<float> &storage) {
  return matrix.isRowMajor()
             ? toRowMajor(matrix, storage)
             : toRowMajor(matrix.transposed(), storage).transposed();
}

static void multiplyWithOneDnn(const Matrix<float> &a, const Matrix<float> &b,
                               Rows<float> c, bool accumulate) {
  auto order = [](const Matrix<float> &x) {
    return x.isRowMajor() ? 'N' : 'T';
  };
  auto stride = [](const Matrix<float> &x) {
    return (x.isRowMajor() ? x : x.transposed()).asRows().stride;
  };
  dnnl_status_t status = dnnl_sgemm(
      order(a), order(b), a.rows, b.columns, a.columns, 1, a.data, stride(a),
      b.data, stride(b), accumulate ? 1 : 0, c.data, c.stride);
  if (status != dnnl_success)
    fail("oneDNN cannot multiply ", a.rows, "x", a.columns, " by ", b.rows, "x",
         b.columns, ": ", dnnl_status2str(status));
}

/// Whether dot products beat oneDNN: b is used too few times to repay packing
/// it, a stays in the cache, and rows are long enough to repay adding up lanes.
static bool prefersDotProducts(int64_t m, int64_t k) {
  return m <= 4 || (m <= 32 && k >= 128 && m * k <= 128 << 10);
}

template <typename T>
static void multiply(const Matrix<T> &a, const Matrix<T> &b, Rows<Wide<T>> c,
                     bool accumulate) {
  static thread_local std::vector<Wide<T>> aStorage, bStorage;
  int64_t m = a.rows, n = b.columns, k = a.columns;
  if (b.transposed().isRowMajor() && prefersDotProducts(m, k))
    return dotProducts(m, n, k, toRowMajor(a, aStorage).asRows(),
                       b.transposed().asRows(), c, accumulate);

  // What has to be copied of b is copied a few columns at a time.
  constexpr int64_t panel = 256;
  if constexpr (std::is_same_v<T, double>) {
    // oneDNN has no f64.
    Rows<const double> left = toRowMajor(a, aStorage).asRows();
    for (int64_t j = 0; j < n; j += panel) {
      auto right = toRowMajor(b.sliceColumns(j, panel).transposed(), bStorage);
      dotProducts(m, right.rows, k, left, right.asRows(), {c[0] + j, c.stride},
                  accumulate);
    }
  } else {
    Matrix<float> left = toFloat(a, aStorage);
    int64_t width = std::is_same_v<T, float> ? n : panel;
    for (int64_t j = 0; j < n; j += width)
      multiplyWithOneDnn(left, toFloat(b.sliceColumns(j, width), bStorage),
                         {c[0] + j, c.stride}, accumulate);
  }
}

template <typename T>
static void gemmOf(const DTensorGemm &product) {
  auto [type, accumulate, batch, m, n, k, a, b, c] = product;
  if (m == 0 || n == 0)
    return;
  for (int64_t i = 0; i < batch; ++i) {
    auto operand = [i](const DTensorMatrices &x, int64_t rows,
                       int64_t columns) {
      return Matrix<T>{static_cast<const T *>(x.data) + i * x.batchStride, rows,
                       columns, x.rowStride, x.columnStride};
    };
    Rows<Wide<T>> result{static_cast<Wide<T> *>(c.data) + i * c.batchStride,
                         m == 1 ? n : c.rowStride};
    if (k > 0)
      multiply(operand(a, m, k), operand(b, k, n), result, accumulate != 0);
    else if (!accumulate)
      for (int64_t row = 0; row < m; ++row)
        std::fill_n(result[row], n, 0);
  }
}

void dtensor::runtime::gemm(const DTensorGemm &product) {
  if (std::min({product.batch, product.m, product.n, product.k}) < 0)
    fail("a matrix product has a negative size");
  switch (product.elementType) {
  case DTENSOR_F16:
    return gemmOf<Float16>(product);
  case DTENSOR_BF16:
    return gemmOf<BFloat16>(product);
  case DTENSOR_F32:
    return gemmOf<float>(product);
  case DTENSOR_F64:
    return gemmOf<double>(product);
  default:
    fail("a matrix product needs floating-point elements, not those of type ",
         product.elementType);
  }
}

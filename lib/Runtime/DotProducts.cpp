//===- DotProducts.cpp - Products that stream one operand -----------------===//

#include "DotProducts.h"

#include "Simd.h"

#include <utility>

using namespace dtensor::runtime;

namespace {

/// Works on tiles of up to 4 rows of a by `numStreams` rows of b, with a vector
/// of partial sums for each pair, all in registers.
template <typename T, int VectorBytes>
struct Kernel {
  static constexpr int lanes = VectorBytes / sizeof(Wide<T>);
  static constexpr int numStreams = VectorBytes == 64 ? 4 : 3;
  using Sums = Vector<Wide<T>, lanes>;

  /// Halves the lanes that each sum is spread over, until sum i is in lane
  /// i % lanes of vector i / lanes.
  template <int Count, int Spread, size_t... I>
  DTENSOR_INLINE static void addLanes(Sums *sums,
                                      std::index_sequence<I...> indices) {
    if constexpr (Spread > 1) {
#pragma unroll
      for (int i = 0; i < Count; i += 2) {
        Sums &x = sums[i], &y = sums[std::min(i + 1, Count - 1)];
        sums[i / 2] = __builtin_shufflevector(x, y, (2 * I)...) +
                      __builtin_shufflevector(x, y, (2 * I + 1)...);
      }
      addLanes<(Count + 1) / 2, Spread / 2>(sums, indices);
    }
  }

  /// Adds elements [p, p + count) of each pair of rows to its sum.
  template <int NumRows>
  DTENSOR_INLINE void multiply(Sums *sums, int64_t row, const T *const *streams,
                               int64_t p, int64_t count) const {
    Sums x, y[numStreams];
#pragma unroll
    for (int j = 0; j < numStreams; ++j) {
      loadWide(y[j], streams[j] + p, count);
      __builtin_prefetch(streams[j] + p + b.stride, /*rw=*/0, /*locality=*/2);
    }
#pragma unroll
    for (int i = 0; i < NumRows; ++i) {
      loadWide(x, a[row + i] + p, count);
#pragma unroll
      for (int j = 0; j < numStreams; ++j)
        sums[i * numStreams + j] += x * y[j];
    }
  }

  /// Computes the columns `step`, `step + steps`, ... of NumRows rows of c.
  template <int NumRows>
  DTENSOR_INLINE void tile(int64_t row, int64_t step, int64_t steps) const {
    // A stream that has run out repeats the last row, and is not stored.
    const T *streams[numStreams];
    for (int j = 0; j < numStreams; ++j)
      streams[j] = b[std::min(step + j * steps, n - 1)];

    Sums sums[NumRows * numStreams] = {};
    int64_t p = 0;
    for (; p + lanes <= k; p += lanes)
      multiply<NumRows>(sums, row, streams, p, lanes);
    if (p < k)
      multiply<NumRows>(sums, row, streams, p, k - p);
    addLanes<NumRows * numStreams, lanes>(sums,
                                          std::make_index_sequence<lanes>());

#pragma unroll
    for (int i = 0; i < NumRows * numStreams; ++i) {
      int64_t column = step + i % numStreams * steps;
      if (column >= n)
        continue;
      Wide<T> &result = c[row + i / numStreams][column];
      result = (accumulate ? result : 0) + sums[i / lanes][i % lanes];
    }
  }

  DTENSOR_INLINE void run() const {
    int64_t steps = (n + numStreams - 1) / numStreams;
    for (int64_t step = 0; step < steps; ++step) {
      int64_t row = 0;
      for (; row + 4 <= m; row += 4)
        tile<4>(row, step, steps);
      if (m & 2)
        tile<2>(row, step, steps);
      if (m & 1)
        tile<1>(m - 1, step, steps);
    }
  }

  int64_t m, n, k;
  Rows<const Wide<T>> a;
  Rows<const T> b;
  Rows<Wide<T>> c;
  bool accumulate;
};

} // namespace

template <typename T>
void dtensor::runtime::dotProducts(int64_t m, int64_t n, int64_t k,
                                   Rows<const Wide<T>> a, Rows<const T> b,
                                   Rows<Wide<T>> c, bool accumulate) {
  withWidestVectors([&]<int VectorBytes>() DTENSOR_INLINE {
    Kernel<T, VectorBytes>{m, n, k, a, b, c, accumulate}.run();
  });
}

template void dtensor::runtime::dotProducts(int64_t, int64_t, int64_t,
                                            Rows<const float>,
                                            Rows<const Float16>, Rows<float>,
                                            bool);
template void dtensor::runtime::dotProducts(int64_t, int64_t, int64_t,
                                            Rows<const float>,
                                            Rows<const BFloat16>, Rows<float>,
                                            bool);
template void dtensor::runtime::dotProducts(int64_t, int64_t, int64_t,
                                            Rows<const float>,
                                            Rows<const float>, Rows<float>,
                                            bool);
template void dtensor::runtime::dotProducts(int64_t, int64_t, int64_t,
                                            Rows<const double>,
                                            Rows<const double>, Rows<double>,
                                            bool);

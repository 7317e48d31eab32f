//===- Attention.cpp - Attention on the CPU -------------------------------===//

#include "Attention.h"

#include "Error.h"
#include "Exponential.h"
#include "Gemm.h"
#include "WeightedSums.h"

#include <array>
#include <limits>
#include <vector>

using namespace dtensor::runtime;

/// Taller tiles repay the GEMM's packing of the keys better, and shorter ones
/// skip more of a causal mask. A tile of scores stays in the second-level
/// cache.
static constexpr int64_t tileRows = 64, tileKeys = 512;
/// Up to this many rows, as in generation, repay neither packing nor widening.
static constexpr int64_t fewRows = 8;

template <typename W>
static constexpr W infinity = std::numeric_limits<W>::infinity();

namespace {

template <typename W>
struct Matrix {
  W *operator[](int64_t row) const { return data + row * rowStride; }
  Matrix transposed() const {
    return {data, columns, rows, columnStride, rowStride};
  }
  Matrix sliceRows(int64_t begin, int64_t count) const {
    return {(*this)[begin], count, columns, rowStride, columnStride};
  }
  Rows<const W> rowsFrom(int64_t row) const {
    return {(*this)[row], rowStride};
  }

  W *data = nullptr;
  int64_t rows = 0, columns = 0, rowStride = 0, columnStride = 1;
};

/// Memory that a thread keeps between calls.
template <typename W>
class Scratch {
public:
  Matrix<W> take(int64_t rows, int64_t columns) {
    storage.resize(std::max<size_t>(storage.size(), rows * columns));
    return {storage.data(), rows, columns, columns};
  }

private:
  std::vector<W> storage;
};

/// The work for one batch and key head. Its rows are those of all the heads
/// that share the keys, ordered by query so that a tile's are close together.
template <typename T>
class Kernel {
  using W = Wide<T>;

public:
  Kernel(const DTensorAttention &call, int64_t batch, int64_t keyHead)
      : call(call), batch(batch), keyHead(keyHead),
        group(call.heads / call.keyHeads), scale(static_cast<W>(call.scale)),
        readsInPlace(!call.isBackward && call.queries * group <= fewRows) {}

  void run();

private:
  void forward();
  void backward(Matrix<W> keyGradient, Matrix<W> valueGradient);

  /// Row `i` of the tile, in an operand that has all the heads.
  template <typename Element>
  DTENSOR_INLINE Element *rowOf(const DTensorHeads &heads, int64_t i) const {
    return static_cast<Element *>(heads.data) + batch * heads.strides[0] +
           tile[i].head * heads.strides[1] + tile[i].query * heads.strides[2];
  }
  /// The matrix of an operand that has only the key heads.
  template <typename Element>
  Matrix<Element> matrixOf(const DTensorHeads &heads, int64_t width) const {
    return {static_cast<Element *>(heads.data) + batch * heads.strides[0] +
                keyHead * heads.strides[1],
            call.keys, width, heads.strides[2]};
  }
  int64_t countKeysBefore(int64_t query) const {
    return call.isCausal ? std::min(query, call.keys) : call.keys;
  }
  /// The keys or values that any query sees, in the wide type.
  Matrix<W> widen(const DTensorHeads &heads, int64_t width, Scratch<W> &memory);
  /// The tile's rows of `heads`, times `factor`.
  Matrix<W> pack(const DTensorHeads &heads, int64_t width, W factor,
                 Scratch<W> &memory);
  /// The masked scores of the tile's `queries` for the keys from `first` on.
  Matrix<W> score(Matrix<W> queries, int64_t first);
  template <typename Element>
  DTENSOR_INLINE void applyMask(W *scores, int64_t i, int64_t first,
                                int64_t count) const;

  struct Row {
    int64_t head, query;
  };
  struct Memory {
    Scratch<W> keys, values, queries, scores, sums, gradients, scoreGradients;
  };

  const DTensorAttention &call;
  int64_t batch, keyHead, group;
  W scale;
  bool readsInPlace;
  /// Unless they are read in place.
  Matrix<W> keys, values;
  std::array<Row, tileRows> tile;
  int64_t numRows = 0, numKeys = 0;
  static inline thread_local Memory memory;
};

} // namespace

/// c = a b, or c += a b.
template <typename W>
static void multiply(Matrix<W> a, Matrix<W> b, Matrix<W> c, bool accumulate) {
  auto describe = [](Matrix<W> x) {
    return DTensorMatrices{x.data, 0, x.rowStride, x.columnStride};
  };
  gemm({std::is_same_v<W, float> ? DTENSOR_F32 : DTENSOR_F64, accumulate, 1,
        c.rows, c.columns, a.columns, describe(a), describe(b), describe(c)});
}

template <typename To, typename From, typename W>
DTENSOR_INLINE static inline void scaleRow(To *to, const From *from, W factor,
                                           int64_t count) {
  for (int64_t j = 0; j < count; ++j)
    to[j] = static_cast<To>(static_cast<W>(from[j]) * factor);
}

/// May or may not be NaN if an element is.
template <int Bytes, typename W>
DTENSOR_INLINE static inline W findMaximum(const W *row, int64_t count, W top) {
  constexpr int lanes = Bytes / sizeof(W);
  Vector<W, lanes> tops = top, next;
  int64_t j = 0;
  for (; j + lanes <= count; j += lanes) {
    __builtin_memcpy(&next, row + j, Bytes);
    tops = next > tops ? next : tops;
  }
  for (; j < count; ++j)
    top = std::max(top, row[j]);
  return std::max(top, __builtin_reduce_max(tops));
}

/// Replaces each x by e^(x - shift), and returns their sum.
template <typename W>
DTENSOR_INLINE static inline W exponentiate(W *row, int64_t count, W shift) {
  W sum = 0;
#pragma clang loop interleave_count(2)
  for (int64_t j = 0; j < count; ++j) {
    W power = row[j] = exponential(row[j] - shift);
    {
#pragma clang fp reassociate(on)
      sum += power;
    }
  }
  return sum;
}

template <typename T>
Matrix<Wide<T>> Kernel<T>::widen(const DTensorHeads &heads, int64_t width,
                                 Scratch<W> &scratch) {
  Matrix<T> stored = matrixOf<T>(heads, width);
  if constexpr (std::is_same_v<T, W>) {
    return stored;
  } else {
    Matrix<W> wide = scratch.take(countKeysBefore(call.queries), width);
    withWidestVectors([&]<int>() DTENSOR_INLINE {
      for (int64_t i = 0; i < wide.rows; ++i)
        scaleRow(wide[i], stored[i], W(1), width);
    });
    return wide;
  }
}

template <typename T>
Matrix<Wide<T>> Kernel<T>::pack(const DTensorHeads &heads, int64_t width,
                                W factor, Scratch<W> &scratch) {
  Matrix<W> packed = scratch.take(numRows, width);
  withWidestVectors([&]<int>() DTENSOR_INLINE {
    for (int64_t i = 0; i < numRows; ++i)
      scaleRow(packed[i], rowOf<T>(heads, i), factor, width);
  });
  return packed;
}

template <typename T>
template <typename Element>
inline void Kernel<T>::applyMask(W *scores, int64_t i, int64_t first,
                                 int64_t count) const {
  int64_t stride = call.mask.strides[3];
  const Element *mask = rowOf<Element>(call.mask, i) + first * stride;
  auto asTerm = [](Element element) DTENSOR_INLINE {
    if constexpr (std::is_integral_v<Element>)
      return element ? W(0) : -infinity<W>;
    else
      return static_cast<W>(element);
  };
  if (stride == 0)
    for (int64_t j = 0; j < count; ++j)
      scores[j] += asTerm(*mask);
  else
    for (int64_t j = 0; j < count; ++j)
      scores[j] += asTerm(mask[j]);
}

template <typename T>
Matrix<Wide<T>> Kernel<T>::score(Matrix<W> queries, int64_t first) {
  int64_t count = std::min(tileKeys, numKeys - first);
  Matrix<W> scores = memory.scores.take(numRows, count);
  if (readsInPlace)
    dotProducts<T>(numRows, count, call.width, queries.rowsFrom(0),
                   matrixOf<T>(call.key, call.width).rowsFrom(first),
                   {scores.data, count}, false);
  else
    multiply(queries, keys.sliceRows(first, count).transposed(), scores, false);
  withWidestVectors([&]<int>() DTENSOR_INLINE {
    for (int64_t i = 0; i < numRows; ++i) {
      int64_t visible = std::clamp<int64_t>(
          countKeysBefore(tile[i].query + 1) - first, 0, count);
      if (call.maskType == DTENSOR_BOOL)
        applyMask<uint8_t>(scores[i], i, first, visible);
      else if (call.maskType == call.elementType)
        applyMask<T>(scores[i], i, first, visible);
      else if (call.maskType >= 0)
        applyMask<W>(scores[i], i, first, visible);
      for (int64_t j = visible; j < count; ++j)
        scores[i][j] = -infinity<W>;
    }
  });
  return scores;
}

template <typename T>
void Kernel<T>::forward() {
  Matrix<W> queries = pack(call.query, call.width, scale, memory.queries);
  Matrix<W> sums = memory.sums.take(numRows, call.valueWidth);
  std::fill_n(sums.data, sums.rows * sums.columns, 0);
  std::array<W, tileRows> tops, totals = {};
  tops.fill(-infinity<W>);
  // Until a row has seen a key, all its powers are e^-inf.
  auto shiftOf = [](W top)
                     DTENSOR_INLINE { return top == -infinity<W> ? 0 : top; };

  for (int64_t first = 0; first < numKeys; first += tileKeys) {
    Matrix<W> scores = score(queries, first);
    withWidestVectors([&]<int Bytes>() DTENSOR_INLINE {
      for (int64_t i = 0; i < numRows; ++i) {
        W top = findMaximum<Bytes>(scores[i], scores.columns, tops[i]);
        if (first > 0) {
          W decay = exponential(tops[i] - shiftOf(top));
          totals[i] *= decay;
          scaleRow(sums[i], sums[i], decay, sums.columns);
        }
        totals[i] += exponentiate(scores[i], scores.columns, shiftOf(top));
        tops[i] = top;
      }
    });
    if (readsInPlace)
      WeightedSums<T>{numRows,
                      sums.columns,
                      scores.columns,
                      scores.rowsFrom(0),
                      matrixOf<T>(call.value, sums.columns).rowsFrom(first),
                      {sums.data, sums.rowStride}}
          .run();
    else
      multiply(scores, values.sliceRows(first, scores.columns), sums, true);
  }

  withWidestVectors([&]<int>() DTENSOR_INLINE {
    for (int64_t i = 0; i < numRows; ++i) {
      W total = totals[i] == 0 ? 1 : totals[i];
      scaleRow(rowOf<T>(call.output, i), sums[i], 1 / total, sums.columns);
      *rowOf<W>(call.logSumExp, i) = shiftOf(tops[i]) + std::log(total);
    }
  });
}

template <typename T>
void Kernel<T>::backward(Matrix<W> keyGradient, Matrix<W> valueGradient) {
  Matrix<W> queries = pack(call.query, call.width, scale, memory.queries);
  Matrix<W> gradients =
      pack(call.outputGradient, call.valueWidth, 1, memory.gradients);
  Matrix<W> sums = memory.sums.take(numRows, call.width);
  std::fill_n(sums.data, sums.rows * sums.columns, 0);
  // A row's weighted mean of its weights' gradients, had without the weights.
  std::array<W, tileRows> means;
  withWidestVectors([&]<int>() DTENSOR_INLINE {
#pragma clang fp reassociate(on)
    for (int64_t i = 0; i < numRows; ++i) {
      const T *output = rowOf<T>(call.output, i);
      W mean = 0;
      for (int64_t j = 0; j < gradients.columns; ++j)
        mean += gradients[i][j] * static_cast<W>(output[j]);
      means[i] = mean;
    }
  });

  for (int64_t first = 0; first < numKeys; first += tileKeys) {
    Matrix<W> weights = score(queries, first);
    int64_t count = weights.columns;
    Matrix<W> ofScores = memory.scoreGradients.take(numRows, count);
    multiply(gradients, values.sliceRows(first, count).transposed(), ofScores,
             false);
    withWidestVectors([&]<int>() DTENSOR_INLINE {
      for (int64_t i = 0; i < numRows; ++i) {
        W shift = *rowOf<W>(call.logSumExp, i), mean = means[i];
        W *__restrict weight = weights[i], *__restrict ofScore = ofScores[i];
        for (int64_t j = 0; j < count; ++j) {
          weight[j] = exponential(weight[j] - shift);
          ofScore[j] = weight[j] * (ofScore[j] - mean);
        }
      }
    });
    multiply(weights.transposed(), gradients,
             valueGradient.sliceRows(first, count), true);
    multiply(ofScores.transposed(), queries,
             keyGradient.sliceRows(first, count), true);
    multiply(ofScores, keys.sliceRows(first, count), sums, true);
  }

  withWidestVectors([&]<int>() DTENSOR_INLINE {
    for (int64_t i = 0; i < numRows; ++i)
      scaleRow(rowOf<W>(call.queryGradient, i), sums[i], scale, sums.columns);
  });
}

template <typename T>
void Kernel<T>::run() {
  if (!readsInPlace) {
    keys = widen(call.key, call.width, memory.keys);
    values = widen(call.value, call.valueWidth, memory.values);
  }
  auto zeroed = [&](const DTensorHeads &heads, int64_t width) {
    Matrix<W> matrix = matrixOf<W>(heads, width);
    for (int64_t i = 0; i < matrix.rows; ++i)
      std::fill_n(matrix[i], width, 0);
    return matrix;
  };
  Matrix<W> keyGradient, valueGradient;
  if (call.isBackward) {
    keyGradient = zeroed(call.keyGradient, call.width);
    valueGradient = zeroed(call.valueGradient, call.valueWidth);
  }

  int64_t allRows = call.queries * group;
  for (int64_t first = 0; first < allRows; first += tileRows) {
    numRows = std::min(tileRows, allRows - first);
    for (int64_t i = 0; i < numRows; ++i)
      tile[i] = {keyHead * group + (first + i) % group, (first + i) / group};
    numKeys = countKeysBefore(tile[numRows - 1].query + 1);
    if (call.isBackward)
      backward(keyGradient, valueGradient);
    else
      forward();
  }
}

template <typename T>
static void attentionOf(const DTensorAttention &call) {
  int64_t wideType = std::is_same_v<T, double> ? DTENSOR_F64 : DTENSOR_F32;
  if (call.maskType != -1 && call.maskType != DTENSOR_BOOL &&
      call.maskType != call.elementType && call.maskType != wideType)
    fail("attention cannot take a mask of type ", call.maskType);
  for (int64_t batch = 0; batch < call.batch; ++batch)
    for (int64_t keyHead = 0; keyHead < call.keyHeads; ++keyHead)
      Kernel<T>(call, batch, keyHead).run();
}

void dtensor::runtime::attention(const DTensorAttention &call) {
  if (std::min({call.batch, call.heads, call.keyHeads, call.queries, call.keys,
                call.width, call.valueWidth}) < 0)
    fail("attention has a negative size");
  if ((call.keyHeads == 0 ? call.heads : call.heads % call.keyHeads) != 0)
    fail("attention cannot share ", call.keyHeads, " key heads among ",
         call.heads, " heads");
  switch (call.elementType) {
  case DTENSOR_F16:
    return attentionOf<Float16>(call);
  case DTENSOR_BF16:
    return attentionOf<BFloat16>(call);
  case DTENSOR_F32:
    return attentionOf<float>(call);
  case DTENSOR_F64:
    return attentionOf<double>(call);
  default:
    fail("attention needs floating-point elements, not those of type ",
         call.elementType);
  }
}

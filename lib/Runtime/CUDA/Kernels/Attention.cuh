//===- Attention.cuh - Attention that stores no scores ----------*- C++ -*-===//
//
// FlashAttention's method, on tiles of 64 keys, with no atomic operations.
//
// The query heads that share a key head form a group, and their queries become
// the rows of one matrix, so that the keys are read once for the whole group.
// Row r is query r / group of head r % group.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_KERNELS_ATTENTION_CUH
#define DTENSOR_LIB_RUNTIME_CUDA_KERNELS_ATTENTION_CUH

#include "Masks.cuh"

namespace dtensor::runtime::kernels {

constexpr int chunkTiles = columnChunk / tileSize;
constexpr int laneRows = tileSize * rowLanes / blockThreads;
using Tile = Fragment<float, laneRows>;

struct AttentionMemory {
  SharedTiles<float> shared;
  /// A tile of weights or of the scores' gradients, by row and key.
  float weights[tileSize][tileSize + 1];
};

/// The attention of one sequence and key head, on elements of type T.
template <typename T>
struct Head {
  __device__ Head(const DTensorAttention &call, int64_t batch, int64_t keyHead,
                  AttentionMemory &memory)
      : call(call), sequence(call, batch), keyHead(keyHead),
        group(call.heads / call.keyHeads), rows(group * call.queries),
        memory(memory) {}

  __device__ int64_t getHead(uint32_t row) const {
    return keyHead * group + row % group;
  }
  __device__ int64_t getQuery(uint32_t row) const { return row / group; }
  __device__ int64_t locateRow(const DTensorHeads &x, int64_t row) const {
    return locate(x, sequence.batch, getHead(row), getQuery(row));
  }
  __device__ int64_t locateKey(const DTensorHeads &x, int64_t key) const {
    return locate(x, sequence.batch, keyHead, key);
  }

  /// No row of the tile that starts at `firstRow` sees a key outside [getBegin,
  /// getEnd).
  __device__ int64_t getBegin(int64_t firstRow) const {
    return sequence.getBegin(getQuery(firstRow));
  }
  __device__ int64_t getEnd(int64_t firstRow) const {
    return sequence.getEnd(getQuery(least(firstRow + tileSize, rows) - 1));
  }

  /// Returns the dot product of each of a tile's rows of `left` with each of
  /// its keys of `right`.
  __device__ Tile multiply(const DTensorHeads &left, const DTensorHeads &right,
                           int64_t width, int64_t firstRow, int64_t firstKey,
                           int64_t end) const {
    Tile tile;
    addMatmul(
        tile, memory.shared, width,
        makeOperand(rows - firstRow, true,
                    [&](int row, int64_t term) {
                      return load<T>(left.data,
                                     locateRow(left, firstRow + row) + term);
                    }),
        makeOperand(end - firstKey, true, [&](int key, int64_t term) {
          return load<T>(right.data, locateKey(right, firstKey + key) + term);
        }));
    return tile;
  }

  /// Returns a tile of scaled and masked scores. Where the tile extends past
  /// the last row or the last key, they are minus infinity.
  __device__ Tile getScores(int64_t firstRow, int64_t firstKey,
                            int64_t end) const {
    Tile scores =
        multiply(call.query, call.key, call.width, firstRow, firstKey, end);
    scores.forEach([&](int tileRow, int tileKey, int i, int j) {
      int64_t row = firstRow + tileRow, key = firstKey + tileKey;
      float term = row < rows && key < end
                       ? sequence.getTerm(getHead(row), getQuery(row), key)
                       : -INFINITY;
      float &score = scores.values[i][j];
      score = term == -INFINITY ? term
                                : score * static_cast<float>(call.scale) + term;
    });
    return scores;
  }

  __device__ float getKeptScale(int64_t row, int64_t key) const {
    return sequence.getKeptScale(getHead(row), getQuery(row), key);
  }

  /// Adds `weights`, or their transpose, times a chunk of the columns of `x` to
  /// `sums`. `locateTerm` finds the row of `x` for each of the `terms`.
  template <typename Locate>
  __device__ void addWeighted(Tile (&sums)[chunkTiles], const Tile &weights,
                              bool isTransposed, int64_t lines, int64_t terms,
                              const DTensorHeads &x, Locate locateTerm,
                              int64_t firstColumn, int64_t width) const {
    // No barrier is needed before these writes: the last reads of
    // `memory.weights` came before a barrier in `addMatmul`.
    weights.forEach([&](int row, int key, int i, int j) {
      memory.weights[row][key] = weights.values[i][j];
    });
    auto left = makeOperand(lines, !isTransposed, [&](int line, int64_t term) {
      return isTransposed ? memory.weights[term][line]
                          : memory.weights[line][term];
    });
#pragma unroll
    for (int tile = 0; tile < chunkTiles; ++tile)
      if (int64_t first = firstColumn + tile * tileSize; first < width)
        addMatmul(
            sums[tile], memory.shared, least<int64_t>(terms, tileSize), left,
            makeOperand(width - first, false, [&](int column, int64_t term) {
              return load<T>(x.data, locateTerm(term) + first + column);
            }));
  }

  /// Calls `body(sum, line, column, i)` for each of this thread's elements of
  /// `sums` that is within `lines` and `width`. A line is a row or a key, and
  /// `i` is its index among the thread's lines.
  template <typename Body>
  DTENSOR_DEVICE void
  forEachSum(const Tile (&sums)[chunkTiles], int64_t firstLine, int64_t lines,
             int64_t firstColumn, int64_t width, Body body) {
#pragma unroll
    for (int tile = 0; tile < chunkTiles; ++tile)
      Tile::forEach([&](int tileLine, int tileColumn, int i, int j) {
        int64_t line = firstLine + tileLine;
        int64_t column = firstColumn + tile * tileSize + tileColumn;
        if (line < lines && column < width)
          body(sums[tile].values[i][j], line, column, i);
      });
  }

  /// Recomputes a tile of the forward's `weights`, and sets `ofScores` to the
  /// gradients of its unscaled scores.
  __device__ void differentiate(int64_t firstRow, int64_t firstKey, int64_t end,
                                Tile &weights, Tile &ofScores) const {
    weights = getScores(firstRow, firstKey, end);
    ofScores = multiply(call.outputGradient, call.value, call.valueWidth,
                        firstRow, firstKey, end);
    float means[laneRows], logSumExps[laneRows];
#pragma unroll
    for (int i = 0; i < laneRows; ++i) {
      int64_t row = least(firstRow + Tile::getRow(i), rows - 1);
      int64_t output = locateRow(call.output, row);
      int64_t gradient = locateRow(call.outputGradient, row);
      float sum = 0;
      for (int64_t column = Tile::getColumn(0); column < call.valueWidth;
           column += rowLanes)
        sum += load<T>(call.output.data, output + column) *
               load<T>(call.outputGradient.data, gradient + column);
      means[i] = sumRow(sum);
      logSumExps[i] =
          load<float>(call.logSumExp.data, locateRow(call.logSumExp, row));
    }
    Tile::forEach([&](int row, int key, int i, int j) {
      float &weight = weights.values[i][j], &gradient = ofScores.values[i][j];
      if (weight == -INFINITY) {
        weight = gradient = 0;
        return;
      }
      float kept = getKeptScale(firstRow + row, firstKey + key);
      weight = expf(weight - logSumExps[i]);
      gradient = weight * (gradient * kept - means[i]) *
                 static_cast<float>(call.scale);
      weight *= kept;
    });
  }

  const DTensorAttention &call;
  Sequence sequence;
  int64_t keyHead;
  uint32_t group;
  int64_t rows;
  AttentionMemory &memory;
};

/// Calls `body(head, index)` in some block, for each sequence, each key head
/// and each index below `count`. Skips the sequences that cuDNN has computed.
template <typename T, typename Body>
DTENSOR_DEVICE void forEachHead(const Attention &p, int64_t count, Body body) {
  __shared__ AttentionMemory memory;
  for (int64_t block = blockIdx.x;
       block < p.call.batch * p.call.keyHeads * count; block += gridDim.x) {
    int64_t batch = block, index = peel(batch, count);
    int64_t keyHead = peel(batch, p.call.keyHeads);
    if (!p.isDone || !p.isDone[batch])
      body(Head<T>(p.call, batch, keyHead, memory), index);
  }
}

DTENSOR_DEVICE int64_t countRowTiles(const DTensorAttention &call) {
  return ceilDiv(call.heads / call.keyHeads * call.queries, tileSize);
}

template <typename T>
DTENSOR_DEVICE void attend(const Attention &p) {
  const DTensorAttention &call = p.call;
  int64_t chunks = countChunks(call.valueWidth);
  int64_t count = countRowTiles(call) * chunks;
  forEachHead<T>(p, count, [&](const auto &head, int64_t index) {
    int64_t firstColumn = peel(index, chunks) * columnChunk;
    int64_t firstRow = index * tileSize;
    int64_t end = head.getEnd(firstRow);
    Tile sums[chunkTiles];
    float tops[laneRows], totals[laneRows];
#pragma unroll
    for (int i = 0; i < laneRows; ++i)
      tops[i] = -INFINITY, totals[i] = 0;

    for (int64_t firstKey = head.getBegin(firstRow); firstKey < end;
         firstKey += tileSize) {
      Tile weights = head.getScores(firstRow, firstKey, end);
#pragma unroll
      for (int i = 0; i < laneRows; ++i) {
        float top = tops[i], total = 0;
        for (float score : weights.values[i])
          top = fmaxf(top, score);
        top = reduceRow(top, [](float a, float b) { return fmaxf(a, b); });
        float shift = top == -INFINITY ? 0 : top;
        float correction = expf(tops[i] - shift);
        for (float &weight : weights.values[i])
          total += weight = expf(weight - shift);
        tops[i] = top;
        totals[i] = totals[i] * correction + sumRow(total);
        for (Tile &tile : sums)
          for (float &sum : tile.values[i])
            sum *= correction;
      }
      if (call.seed)
        Tile::forEach([&](int row, int key, int i, int j) {
          weights.values[i][j] *=
              head.getKeptScale(firstRow + row, firstKey + key);
        });
      head.addWeighted(
          sums, weights, /*isTransposed=*/false, head.rows - firstRow,
          end - firstKey, call.value,
          [&](int64_t key) {
            return head.locateKey(call.value, firstKey + key);
          },
          firstColumn, call.valueWidth);
    }

    head.forEachSum(
        sums, firstRow, head.rows, firstColumn, call.valueWidth,
        [&](float sum, int64_t row, int64_t column, int i) {
          store(totals[i] == 0 ? 0 : sum / totals[i], call.output.data,
                head.locateRow(call.output, row) + column, call.elementType);
        });
#pragma unroll
    for (int i = 0; i < laneRows; ++i) {
      int64_t row = firstRow + Tile::getRow(i);
      if (row >= head.rows || firstColumn + Tile::getColumn(0) > 0)
        continue;
      store(totals[i] == 0 ? 0 : tops[i] + logf(totals[i]), call.logSumExp.data,
            head.locateRow(call.logSumExp, row), DTENSOR_F32);
    }
  });
}

/// `operand` is 0, 1 or 2 for the query, the key or the value.
DTENSOR_DEVICE int64_t getGradientType(const DTensorAttention &call,
                                       int operand) {
  return call.narrowGradients >> operand & 1 ? call.elementType : DTENSOR_F32;
}

template <typename T>
DTENSOR_DEVICE void differentiateQueries(const Attention &p) {
  const DTensorAttention &call = p.call;
  int64_t chunks = countChunks(call.width);
  int64_t count = countRowTiles(call) * chunks;
  forEachHead<T>(p, count, [&](const auto &head, int64_t index) {
    int64_t firstColumn = peel(index, chunks) * columnChunk;
    int64_t firstRow = index * tileSize, end = head.getEnd(firstRow);
    Tile sums[chunkTiles], weights, ofScores;
    for (int64_t firstKey = head.getBegin(firstRow); firstKey < end;
         firstKey += tileSize) {
      head.differentiate(firstRow, firstKey, end, weights, ofScores);
      head.addWeighted(
          sums, ofScores, /*isTransposed=*/false, head.rows - firstRow,
          end - firstKey, call.key,
          [&](int64_t key) { return head.locateKey(call.key, firstKey + key); },
          firstColumn, call.width);
    }
    head.forEachSum(sums, firstRow, head.rows, firstColumn, call.width,
                    [&](float sum, int64_t row, int64_t column, int) {
                      store(sum, call.queryGradient.data,
                            head.locateRow(call.queryGradient, row) + column,
                            getGradientType(call, 0));
                    });
  });
}

template <typename T>
DTENSOR_DEVICE void differentiateKeys(const Attention &p) {
  const DTensorAttention &call = p.call;
  int64_t chunks = countChunks(most(call.width, call.valueWidth));
  int64_t count = ceilDiv(call.keys, tileSize) * chunks;
  forEachHead<T>(p, count, [&](const auto &head, int64_t index) {
    int64_t firstColumn = peel(index, chunks) * columnChunk;
    int64_t firstKey = index * tileSize;
    Tile ofKeys[chunkTiles], ofValues[chunkTiles];
    for (int64_t firstRow = 0; firstRow < head.rows; firstRow += tileSize) {
      int64_t end = head.getEnd(firstRow);
      if (firstKey >= end || firstKey + tileSize <= head.getBegin(firstRow))
        continue;
      Tile weights, ofScores;
      head.differentiate(firstRow, firstKey, end, weights, ofScores);
      auto add = [&](auto &sums, const auto &tile, const DTensorHeads &x,
                     int64_t width) {
        head.addWeighted(
            sums, tile, /*isTransposed=*/true, end - firstKey,
            head.rows - firstRow, x,
            [&](int64_t row) { return head.locateRow(x, firstRow + row); },
            firstColumn, width);
      };
      add(ofValues, weights, call.outputGradient, call.valueWidth);
      add(ofKeys, ofScores, call.query, call.width);
    }
    auto write = [&](const auto &sums, const DTensorHeads &x, int64_t width,
                     int operand) {
      head.forEachSum(sums, firstKey, call.keys, firstColumn, width,
                      [&](float sum, int64_t key, int64_t column, int) {
                        store(sum, x.data, head.locateKey(x, key) + column,
                              getGradientType(call, operand));
                      });
    };
    write(ofKeys, call.keyGradient, call.width, 1);
    write(ofValues, call.valueGradient, call.valueWidth, 2);
  });
}

} // namespace dtensor::runtime::kernels

#endif // DTENSOR_LIB_RUNTIME_CUDA_KERNELS_ATTENTION_CUH

//===- Decode.cuh - Attention of few queries, in one launch -----*- C++ -*-===//
//
// A warp takes one query of one head, and tiles of 32 keys. Each lane loads 4
// columns of every key and value in the tile. Neighbouring warps have the heads
// that share those keys, so all but the first find them in the cache.
//
// Few queries cannot fill the device, so several warps split a query's tiles.
// Each leaves its part in memory and counts its arrival. The last to arrive
// merges all parts in order, so the result does not depend on which that is.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_KERNELS_DECODE_CUH
#define DTENSOR_LIB_RUNTIME_CUDA_KERNELS_DECODE_CUH

#include "Masks.cuh"

namespace dtensor::runtime::kernels {

constexpr unsigned allLanes = ~0U;

/// Four neighbouring elements, which stay packed until they are used.
template <typename T>
struct alignas(decodeColumns * sizeof(T)) Quad {
  __device__ float operator[](int i) const {
    if constexpr (sizeof(T) == sizeof(float))
      return __uint_as_float(words[i]);
    else
      return unpack(T(), words[i / 2], i % 2);
  }
  DTENSOR_DEVICE float unpack(__nv_bfloat16, uint32_t word, bool isHigh) {
    return __uint_as_float(isHigh ? word & 0xffff0000 : word << 16);
  }
  DTENSOR_DEVICE float unpack(__half, uint32_t word, bool isHigh) {
    return widen(__ushort_as_half(isHigh ? word >> 16 : word));
  }

  uint32_t words[sizeof(T)];
};

template <bool IsAligned, typename T>
DTENSOR_DEVICE Quad<T> loadQuad(const T *elements) {
  if constexpr (IsAligned)
    return *reinterpret_cast<const Quad<T> *>(elements);
  Quad<T> quad;
  const auto *halves = reinterpret_cast<const uint16_t *>(elements);
#pragma unroll
  for (unsigned i = 0; i < sizeof(T); ++i)
    quad.words[i] = halves[2 * i] | uint32_t{halves[2 * i + 1]} << 16;
  return quad;
}

/// A lane's share of the attention to some of the keys. Both `total` and `sums`
/// are weighted by exp(score - top).
struct Partial {
  __device__ float getShift() const { return top == -INFINITY ? 0 : top; }

  __device__ void merge(const Partial &other) {
    float before = top;
    top = fmaxf(top, other.top);
    float ours = expf(before - getShift());
    float theirs = expf(other.top - getShift());
    total = total * ours + other.total * theirs;
#pragma unroll
    for (int i = 0; i < decodeColumns; ++i)
      sums[i] = sums[i] * ours + other.sums[i] * theirs;
  }

  float top = -INFINITY, total = 0, sums[decodeColumns] = {};
};

DTENSOR_DEVICE float findWarpMaximum(float value) {
#pragma unroll
  for (int distance = warpLanes / 2; distance > 0; distance /= 2)
    value = fmaxf(value, __shfl_xor_sync(allLanes, value, distance));
  return value;
}

/// Gives lane j the sum of all lanes' `values[j]`. Each step halves the values
/// that a lane holds, so there are 31 shuffles and not 160.
template <int Half = warpLanes / 2>
DTENSOR_DEVICE float sumTransposed(float (&values)[warpLanes], int lane) {
  bool isUpper = lane & Half;
#pragma unroll
  for (int j = 0; j < Half; ++j) {
    float low = values[j], high = values[j + Half];
    values[j] = (isUpper ? high : low) +
                __shfl_xor_sync(allLanes, isUpper ? low : high, Half);
  }
  if constexpr (Half == 1)
    return values[0];
  else
    return sumTransposed<Half / 2>(values, lane);
}

/// One query of one head, and the chunk of its output that a warp computes.
template <typename T, bool IsAligned>
struct DecodedRow {
  /// Loads this lane's columns of the first `count` of 32 rows of `x`. The
  /// other rows may hold anything, so they become zeros.
  __device__ void loadRows(Quad<T> (&rows)[warpLanes], const DTensorHeads &x,
                           int64_t firstKey, int count, int64_t at) const {
    const T *data = static_cast<const T *>(x.data) +
                    locate(x, sequence.batch, keyHead, firstKey) + at;
#pragma unroll
    for (int j = 0; j < warpLanes; ++j, data += x.strides[2])
      rows[j] = j < count ? loadQuad<IsAligned>(data) : Quad<T>{};
  }

  /// Returns the dot product of the query with key `firstKey + lane`.
  __device__ float multiply(int64_t firstKey, int count) const {
    const T *own = static_cast<const T *>(call.query.data) +
                   locate(call.query, sequence.batch, head, query);
    float dots[warpLanes] = {};
#pragma unroll 1
    for (int64_t at = lane * decodeColumns; at < call.width;
         at += columnChunk) {
      Quad<T> left = loadQuad<IsAligned>(own + at);
      Quad<T> keys[warpLanes];
      loadRows(keys, call.key, firstKey, count, at);
#pragma unroll
      for (int j = 0; j < warpLanes; ++j)
#pragma unroll
        for (int i = 0; i < decodeColumns; ++i)
          dots[j] += left[i] * keys[j][i];
    }
    return sumTransposed(dots, lane);
  }

  __device__ Partial attendTo(int64_t firstKey, int count) const {
    float term = sequence.getTerm(head, query, firstKey + lane);
    // A mask may hide most of a static cache.
    if (call.maskType >= 0 && findWarpMaximum(term != -INFINITY) == 0)
      return {};
    Quad<T> values[warpLanes];
    auto loadValues = [&] {
      loadRows(values, call.value, firstKey,
               column < call.valueWidth ? count : 0, column);
    };
    // In f32, the keys and the values do not fit in registers together.
    if constexpr (sizeof(T) < sizeof(float))
      loadValues();
    float score = multiply(firstKey, count) * static_cast<float>(call.scale);
    if constexpr (sizeof(T) == sizeof(float))
      loadValues();
    score = term == -INFINITY ? term : score + term;

    Partial tile;
    tile.top = findWarpMaximum(score);
    float weight = tile.total = expf(score - tile.getShift());
#pragma unroll
    for (int distance = warpLanes / 2; distance > 0; distance /= 2)
      tile.total += __shfl_xor_sync(allLanes, tile.total, distance);
    weight *= sequence.getKeptScale(head, query, firstKey + lane);
#pragma unroll
    for (int j = 0; j < warpLanes; ++j) {
      float ofKey = __shfl_sync(allLanes, weight, j);
#pragma unroll
      for (int i = 0; i < decodeColumns; ++i)
        tile.sums[i] += ofKey * values[j][i];
    }
    return tile;
  }

  __device__ void write(const Partial &whole) const {
    int64_t at = locate(call.output, sequence.batch, head, query) + column;
    bool seesNothing = whole.total == 0;
#pragma unroll
    for (int i = 0; i < decodeColumns; ++i)
      if (column < call.valueWidth)
        store(seesNothing ? 0 : whole.sums[i] / whole.total, call.output.data,
              at + i, call.elementType);
    if (column == 0)
      store(seesNothing ? 0 : whole.top + logf(whole.total),
            call.logSumExp.data,
            locate(call.logSumExp, sequence.batch, head, query), DTENSOR_F32);
  }

  const DTensorAttention &call;
  Sequence sequence;
  int64_t keyHead, head, query, column;
  int lane;
};

/// Stores `partial` as part `split` of `splits`. In the warp that arrives last,
/// replaces it by the merger of all parts, and returns true.
DTENSOR_DEVICE bool mergeIfLast(Partial &partial, DecodePart *parts,
                                uint32_t *arrivals, int split, int splits,
                                int lane) {
  auto locateSums = [&](int part) {
    return reinterpret_cast<float4 *>(parts[part].sums) + lane;
  };
  auto locateScale = [&](int part) {
    return reinterpret_cast<float2 *>(&parts[part].top);
  };
  const float *sums = partial.sums;
  *locateSums(split) = {sums[0], sums[1], sums[2], sums[3]};
  if (lane == 0)
    *locateScale(split) = {partial.top, partial.total};
  __threadfence();
  __syncwarp();
  // The last arrival wraps the counter around to 0.
  int isLast = lane == 0 && atomicInc(arrivals, splits - 1) == splits - 1U;
  __syncwarp();
  if (!__shfl_sync(allLanes, isLast, 0))
    return false;
  __threadfence();
  partial = {};
#pragma unroll 8
  for (int part = 0; part < splits; ++part) {
    float4 theirs = __ldcg(locateSums(part));
    float2 scale = __ldcg(locateScale(part));
    partial.merge({scale.x, scale.y, {theirs.x, theirs.y, theirs.z, theirs.w}});
  }
  return true;
}

template <typename T, bool IsAligned = true>
DTENSOR_DEVICE void decode(const Decode &p) {
  constexpr int blockWarps = decodeThreads / warpLanes;
  const DTensorAttention &call = p.call;
  int64_t group = call.heads / call.keyHeads;
  int64_t chunks = countChunks(call.valueWidth);
  int lane = threadIdx.x % warpLanes;
  for (int64_t warp =
           int64_t{blockIdx.x} * blockWarps + threadIdx.x / warpLanes;
       warp < call.batch * call.heads * call.queries * chunks * p.splits;
       warp += int64_t{gridDim.x} * blockWarps) {
    int64_t batch = warp, member = peel(batch, group);
    int64_t query = peel(batch, call.queries), chunk = peel(batch, chunks);
    int64_t split = peel(batch, p.splits), keyHead = peel(batch, call.keyHeads);
    if (p.isDone && p.isDone[batch])
      continue;
    DecodedRow<T, IsAligned> row{
        call,    Sequence(call, batch),
        keyHead, keyHead * group + member,
        query,   chunk * columnChunk + lane * decodeColumns,
        lane};
    // The grid is for the whole cache, of which the query may see little.
    int64_t end = row.sequence.getEnd(query);
    int64_t begin = least(row.sequence.getBegin(query), end);
    int64_t splits = clamp(ceilDiv(end - begin, warpLanes), 1, p.splits);
    if (split >= splits)
      continue;
    Partial partial;
    for (int64_t key = begin + split * warpLanes; key < end;
         key += splits * warpLanes)
      partial.merge(row.attendTo(key, least<int64_t>(end - key, warpLanes)));
    int64_t output =
        ((batch * call.heads + row.head) * call.queries + query) * chunks +
        chunk;
    if (splits == 1 || mergeIfLast(partial, p.parts + output * p.splits,
                                   p.arrivals + output, split, splits, lane))
      row.write(partial);
  }
}

/// Only the loads differ, so replicas get the same bits wherever their tensors
/// are.
template <typename T>
DTENSOR_DEVICE void decodeMisaligned(const Decode &p) {
  decode<T, /*IsAligned=*/false>(p);
}

DTENSOR_DEVICE void clearArrivals(const Arrivals &p) {
  forEachInGrid(DTENSOR_ARRIVALS, [&](int64_t i) { p.counters[i] = 0; });
}

} // namespace dtensor::runtime::kernels

#endif // DTENSOR_LIB_RUNTIME_CUDA_KERNELS_DECODE_CUH

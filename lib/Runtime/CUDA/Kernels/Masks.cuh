//===- Masks.cuh - Which keys a query sees ----------------------*- C++ -*-===//
//
// The rules of DTensorAttention for causality, windows, lengths, masks and
// dropout, which all of the attention kernels share.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_KERNELS_MASKS_CUH
#define DTENSOR_LIB_RUNTIME_CUDA_KERNELS_MASKS_CUH

#include "Tiles.cuh"

#include <math.h>

namespace dtensor::runtime::kernels {

DTENSOR_DEVICE int64_t locate(const DTensorHeads &x, int64_t batch,
                              int64_t head, int64_t row) {
  return batch * x.strides[0] + head * x.strides[1] + row * x.strides[2];
}

/// Returns how many chunks of columns cover `width`. There is at least one,
/// since the log-sum-exp must be written even if the output has no columns.
DTENSOR_DEVICE int64_t countChunks(int64_t width) {
  return most<int64_t>(ceilDiv(width, columnChunk), 1);
}

/// What hides keys in one sequence of the batch; see DTensorAttention.
struct Sequence {
  __device__ Sequence(const DTensorAttention &call, int64_t batch)
      : call(call), batch(batch), length(call.keys) {
    // An offset beyond this hides the same keys as this one does, and clamping
    // keeps the sums below from overflowing.
    constexpr int64_t far = int64_t{1} << 60;
    offset = clamp(call.queryOffset, -far, far);
    if (const int64_t *offsets = call.queryOffsets.data)
      offset += clamp(offsets[batch * call.queryOffsets.stride], -far, far);
    if (const int64_t *lengths = call.keyLengths.data)
      length = clamp(lengths[batch * call.keyLengths.stride], 0, length);
  }

  /// `query` sees the keys in [getBegin, getEnd), unless the mask hides them.
  __device__ int64_t getBegin(int64_t query) const {
    return call.window > 0 && query + offset >= call.window
               ? query + offset - call.window + 1
               : 0;
  }
  __device__ int64_t getEnd(int64_t query) const {
    return call.isCausal ? clamp(query + offset + 1, 0, length) : length;
  }

  /// Returns what is added to a score, which is minus infinity for a hidden
  /// key.
  __device__ float getTerm(int64_t head, int64_t query, int64_t key) const {
    if (key < getBegin(query) || key >= getEnd(query))
      return -INFINITY;
    if (call.maskType < 0)
      return 0;
    int64_t at =
        locate(call.mask, batch, head, query) + key * call.mask.strides[3];
    if (call.maskType == DTENSOR_BOOL)
      return static_cast<const char *>(call.mask.data)[at] ? 0 : -INFINITY;
    return load<float>(call.mask.data, at, call.maskType);
  }

  /// Returns what dropout multiplies a weight by: 0 or 1 / (1 - dropout). The
  /// random bits come from SplitMix64, so they depend only on the seed and the
  /// weight's position, and the backward can compute them again.
  __device__ float getKeptScale(int64_t head, int64_t query,
                                int64_t key) const {
    if (!call.seed)
      return 1;
    uint64_t x =
        ((batch * call.heads + head) * call.queries + query) * call.keys + key;
    x = *call.seed + x * 0x9E3779B97F4A7C15;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    auto dropout = static_cast<float>(call.dropout);
    return static_cast<float>(x >> 40) < dropout * 0x1p24F ? 0
                                                           : 1 / (1 - dropout);
  }

  const DTensorAttention &call;
  int64_t batch, offset, length;
};

} // namespace dtensor::runtime::kernels

#endif // DTENSOR_LIB_RUNTIME_CUDA_KERNELS_MASKS_CUH

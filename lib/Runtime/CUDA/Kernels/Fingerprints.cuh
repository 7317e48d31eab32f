//===- Fingerprints.cuh - Fingerprints of tensors ---------------*- C++ -*-===//
//
// One launch takes the fingerprints of many tensors. It uses no atomics, so
// equal tensors give equal bits.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_KERNELS_FINGERPRINTS_CUH
#define DTENSOR_LIB_RUNTIME_CUDA_KERNELS_FINGERPRINTS_CUH

#include "Tiles.cuh"

namespace dtensor::runtime::kernels {

DTENSOR_DEVICE void takeFingerprints(const Fingerprints &p) {
  int which = 0;
  while (blockIdx.x >= p.endBlocks[which])
    ++which;
  int64_t first = which == 0 ? 0 : p.endBlocks[which - 1];
  int64_t step = (p.endBlocks[which] - first) * blockThreads;
  Elements tensor = p.tensors[which];

  // All of a thread's slots go to the same sum.
  constexpr int numSums = Fingerprint::numSums;
  static_assert(blockThreads % numSums == 0);
  Bucket ours = {};
  withAdder<__half, __nv_bfloat16>(
      tensor, [](auto x) { return widen(x); },
      [&](auto add) {
        int64_t end = Fingerprint::countSlots(tensor.count);
#pragma unroll 4
        for (int64_t slot = (blockIdx.x - first) * blockThreads + threadIdx.x;
             slot < end; slot += step)
          add(ours, slot);
      });

  __shared__ Bucket buckets[blockThreads];
  buckets[threadIdx.x] = ours;
  __syncthreads();
  if (threadIdx.x > 0)
    return;
  Fingerprint part = {};
  int64_t used = least<int64_t>(tensor.count, blockThreads);
  for (int group = 0; group < used; group += numSums)
#pragma unroll
    for (int i = 0; i < numSums; ++i)
      part.add(i, buckets[group + i]);
  p.parts[blockIdx.x] = part;
}

} // namespace dtensor::runtime::kernels

#endif // DTENSOR_LIB_RUNTIME_CUDA_KERNELS_FINGERPRINTS_CUH

//===- PeerProof.cuh - Trying the path between peers ------------*- C++ -*-===//
//
// One block runs many rounds of the protocol in docs/internals/peers.md, with
// the loads and stores that generated kernels use.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_KERNELS_PEERPROOF_CUH
#define DTENSOR_LIB_RUNTIME_CUDA_KERNELS_PEERPROOF_CUH

#include "Tiles.cuh"

namespace dtensor::runtime::kernels {

template <typename T>
DTENSOR_DEVICE T loadRelaxed(T *address) {
  return __nv_atomic_load_n(address, __NV_ATOMIC_RELAXED,
                            __NV_THREAD_SCOPE_SYSTEM);
}

DTENSOR_DEVICE void storeRelaxed(uint64_t *address, uint64_t value) {
  __nv_atomic_store_n(address, value, __NV_ATOMIC_RELAXED,
                      __NV_THREAD_SCOPE_SYSTEM);
}

/// Returns the data of `*word` once it belongs to `round`, or anything once the
/// host has stopped the waits.
DTENSOR_DEVICE uint32_t awaitWord(const DTensorPeers &peers, uint64_t *word,
                                  uint32_t round, int64_t sender) {
  for (uint32_t misses = 0;; ++misses) {
    uint64_t seen = loadRelaxed(word);
    if (seen >> 32 == round)
      return static_cast<uint32_t>(seen);
    // Looking at the first miss makes the rounds after a stop quick.
    if (misses % 1024 == 0 && loadRelaxed(peers.stop))
      return 0;
    if (misses % 1024 == 1023)
      storeRelaxed(peers.waiting, uint64_t{round} << 32 | (1 + sender));
  }
}

DTENSOR_DEVICE void provePeers(const PeerProof &p) {
  const DTensorPeers &peers = *p.peers;
  auto round = static_cast<uint32_t>(peers.tickets >> 32);
  for (int64_t step = 0; step < p.numRounds; ++step, ++round) {
    int64_t first = p.offsets[step], size = p.offsets[step + 1] - first;
    // The word that this round must rewrite comes after the data, unless the
    // data reaches it.
    int64_t scrubbed = round / 2 % DTENSOR_SLOT_WORDS;
    int64_t count = size + (scrubbed >= size);
    auto locate = [&](int64_t receiver, int64_t sender, int64_t i) {
      return peers.inboxes[receiver] +
             (round % 2 * p.ranks + sender) * DTENSOR_SLOT_WORDS +
             (i < size ? i : scrubbed);
    };

    for (int64_t i = threadIdx.x; i < count; i += blockThreads) {
      uint64_t data = i < size ? p.terms[first + i] : 0;
      for (int64_t receiver = 0; receiver < p.ranks; ++receiver)
        storeRelaxed(locate(receiver, peers.rank, i),
                     uint64_t{round} << 32 | data);
    }
    for (int64_t i = threadIdx.x; i < count; i += blockThreads) {
      uint64_t sum = 0;
      for (int64_t sender = 0; sender < p.ranks; ++sender)
        sum += awaitWord(peers, locate(peers.rank, sender, i), round, sender);
      if (i < size)
        p.sums[first + i] = sum;
    }
    // A word of the next round tells its receiver that all of this round has
    // been read. The barrier and the fence stand for the end of a kernel.
    __syncthreads();
    __threadfence_system();
  }
}

} // namespace dtensor::runtime::kernels

#endif // DTENSOR_LIB_RUNTIME_CUDA_KERNELS_PEERPROOF_CUH

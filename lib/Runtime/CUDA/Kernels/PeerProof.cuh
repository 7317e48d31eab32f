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

/// Two words, which one instruction loads or stores. Only each word is atomic.
struct Line {
  uint64_t words[2];
};

#ifdef __NVCC__
DTENSOR_DEVICE Line loadLine(const uint64_t *address) {
  Line line;
  asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(line.words[0]), "=l"(line.words[1])
               : "l"(address)
               : "memory");
  return line;
}
DTENSOR_DEVICE void storeLine(uint64_t *address, Line line) {
  asm volatile("st.volatile.global.v2.u64 [%0], {%1, %2};" ::"l"(address),
               "l"(line.words[0]), "l"(line.words[1])
               : "memory");
}
#else
// Clang selects the same instructions without inline PTX.
using LineVector = uint64_t __attribute__((vector_size(sizeof(Line))));
DTENSOR_DEVICE Line loadLine(const uint64_t *address) {
  LineVector line = *reinterpret_cast<const volatile LineVector *>(address);
  return {{line[0], line[1]}};
}
DTENSOR_DEVICE void storeLine(uint64_t *address, Line line) {
  *reinterpret_cast<volatile LineVector *>(address) =
      LineVector{line.words[0], line.words[1]};
}
#endif

/// Returns the line at `address` once both words belong to `round`, or anything
/// once the host has stopped the waits.
DTENSOR_DEVICE Line awaitLine(const DTensorPeers &peers,
                              const uint64_t *address, uint32_t round,
                              int64_t sender) {
  for (uint32_t misses = 0;; ++misses) {
    Line line = loadLine(address);
    if (line.words[0] >> 32 == round && line.words[1] >> 32 == round)
      return line;
    // Looking at the first miss makes the rounds after a stop quick.
    if (misses % 1024 == 0 && *static_cast<volatile int64_t *>(peers.stop))
      return line;
    if (misses % 1024 == 1023)
      *static_cast<volatile uint64_t *>(peers.waiting) =
          uint64_t{round} << 32 | (1 + sender);
  }
}

DTENSOR_DEVICE void provePeers(const PeerProof &p) {
  const DTensorPeers &peers = *p.peers;
  auto round = static_cast<uint32_t>(peers.tickets >> 32);
  for (int64_t step = 0; step < p.numRounds; ++step, ++round) {
    int64_t first = p.offsets[step], size = p.offsets[step + 1] - first;
    auto getSlot = [&](int64_t receiver, int64_t sender) {
      return peers.inboxes[receiver] +
             (round % 2 * p.ranks + sender) * DTENSOR_SLOT_WORDS;
    };

    uint64_t number = uint64_t{round} << 32;
    for (int64_t i = 2 * threadIdx.x; i < size; i += 2 * blockThreads) {
      Line line{{number | p.terms[first + i], number | p.terms[first + i + 1]}};
      for (int64_t receiver = 0; receiver < p.ranks; ++receiver)
        storeLine(getSlot(receiver, peers.rank) + i, line);
    }
    for (int64_t i = 2 * threadIdx.x; i < size; i += 2 * blockThreads) {
      uint64_t even = 0, odd = 0;
      for (int64_t sender = 0; sender < p.ranks; ++sender) {
        Line line =
            awaitLine(peers, getSlot(peers.rank, sender) + i, round, sender);
        even += static_cast<uint32_t>(line.words[0]);
        odd += static_cast<uint32_t>(line.words[1]);
      }
      p.sums[first + i] = even;
      p.sums[first + i + 1] = odd;
    }
    // A word of the next round tells its receiver that all of this round has
    // been read. The barrier and the fence stand for the end of a kernel.
    __syncthreads();
    __threadfence_system();
  }
}

} // namespace dtensor::runtime::kernels

#endif // DTENSOR_LIB_RUNTIME_CUDA_KERNELS_PEERPROOF_CUH

//===- PeerABI.h - Collectives over peer memory -------------------*- C -*-===//
//
// The device memory through which a group's kernels exchange small tensors. The
// runtime sets it up, and generated kernels follow the protocol of
// docs/internals/peers.md on it.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_RUNTIME_PEERABI_H
#define DTENSOR_RUNTIME_PEERABI_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/// The most ranks in a group, and the most words that one sends to another in a
/// round. A word's low half is data, and its high half is the round's number.
enum { DTENSOR_MAX_PEERS = 8, DTENSOR_SLOT_WORDS = 1 << 16 };
/// Words travel in pairs, called lines, which hold this much data.
enum { DTENSOR_LINE_BYTES = 8 };

/// One rank's view of a group, in its own device's memory.
typedef struct DTensorPeers {
  /// Each rank's inbox, this rank's included. In round `r`, `sender` writes the
  /// slot that starts at word
  /// `((r % 2) * ranks + sender) * DTENSOR_SLOT_WORDS`. At first, every word
  /// has the number of the round before the first.
  uint64_t *inboxes[DTENSOR_MAX_PEERS];
  /// This rank's position in the group.
  int64_t rank;
  /// In mapped host memory. Now and then, a thread that polls in vain stores
  /// `round << 32 | (1 + site * DTENSOR_MAX_PEERS + sender)` here, where `site`
  /// is the index in "collectives" plus the frame's `firstSite`.
  uint64_t *waiting;
  /// In mapped host memory. Every wait ends once this is not 0. Only the host
  /// stores to it, after an abort or a timeout, because it must first keep the
  /// caller from using unreduced results.
  int64_t *stop;
  /// The high half is the number of the next round to be received. The low half
  /// counts the tickets with which a kernel's blocks share out that round's
  /// words, and is 0 between kernels.
  uint64_t tickets;
  /// Entry `r % 2` counts the tickets of round `r` whose work is done. It is 0
  /// when that round begins.
  uint32_t finished[2];
} DTensorPeers;

#ifdef __cplusplus
}
#endif

#endif // DTENSOR_RUNTIME_PEERABI_H

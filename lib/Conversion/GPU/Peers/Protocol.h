//===- Protocol.h - The device code of an exchange --------------*- C++ -*-===//
//
// Builds the code with which kernels send to their peers' inboxes and receive
// from their own. docs/internals/peers.md says why it is right.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_CONVERSION_GPU_PEERS_PROTOCOL_H
#define DTENSOR_LIB_CONVERSION_GPU_PEERS_PROTOCOL_H

#include "GPU/DeviceBuilder.h"
#include "dtensor/Runtime/PeerABI.h"
#include "dtensor/Sharding/Layout.h"

namespace mlir::dtensor {

inline constexpr int64_t lineBytes = DTENSOR_LINE_BYTES,
                         slotLines = DTENSOR_SLOT_WORDS / 2;
/// The shared memory that `emitRound` takes.
inline constexpr int64_t roundSharedBytes = sizeof(DTensorPeers::tickets);

/// The ranks that take part. `peers` is the host's address of their
/// DTensorPeers.
struct PeerGroup {
  Value peers;
  int64_t ranks;
};

/// One collective's part of a round. Its values are the host's.
struct Message {
  /// Its lines in each slot. There are none if NCCL carries it.
  Value firstLine, lines;
  /// How many elements a rank sends to each peer.
  Size elements;
  Type element;
  Value input, output;
  /// Whether the input has a block for each peer, or all peers get the same.
  bool isScattered = false;
  /// With none, the output has a block for each peer.
  std::optional<Reduction> reduction;
  /// Whether the kernel that made the input has sent it.
  Value isSent;
  /// What to report in `DTensorPeers::waiting`.
  Value site;
};

/// Sends `line` of `message`, which is not scattered, to the rank `receiver`
/// for the next round. It does not wait.
void emitSend(DeviceBuilder &builder, const PeerGroup &group,
              const Message &message, Value line, Value receiver);

/// Carries out a round of `lines` lines, unless that is 0. Every thread of the
/// kernel's `grid` blocks of `threads` must reach this code once. Afterwards
/// each of them can read all the outputs.
void emitRound(DeviceBuilder &builder, CodeBuilder &host,
               const PeerGroup &group, ArrayRef<Message> messages, Value lines,
               Value grid, int64_t threads);

} // namespace mlir::dtensor

#endif // DTENSOR_LIB_CONVERSION_GPU_PEERS_PROTOCOL_H

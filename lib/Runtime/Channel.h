//===- Channel.h - Messages from one rank to another ------------*- C++ -*-===//
//
// A channel is a ring of two chunks in shared memory, made when first used.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CHANNEL_H
#define DTENSOR_LIB_RUNTIME_CHANNEL_H

#include "Peers.h"

#include <nccl.h>

#include <span>

namespace dtensor::runtime {

class Channel;

/// A send or a receive.
struct Transfer {
  Channel *channel;
  bool isSend;
  /// Only read by a send.
  std::byte *data;
  size_t count;
  ncclDataType_t type;

  size_t movedBytes = 0;
  bool isDone = false;
};

class Channel {
public:
  static constexpr size_t fileBytes = SharedFile::granularity;

  /// `peer` is the world's rank at the other end.
  Channel(Peers &peers, int peer, size_t offset);

  /// Does all `transfers` at once, so that ranks which send to each other do
  /// not deadlock. Those in one direction of one channel keep their order.
  static void complete(std::span<Transfer> transfers);

private:
  struct Ring;

  Ring &getRing() const;
  bool canAdvance(const Transfer &transfer) const;
  /// Moves one chunk.
  void advance(Transfer &transfer);

  Peers &peers;
  int peer;
  Mapping ring;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CHANNEL_H

//===- Channel.cpp - Messages from one rank to another --------------------===//

#include "Channel.h"

#include "Error.h"
#include "Reduce.h"

#include <algorithm>
#include <atomic>
#include <vector>

using namespace dtensor::runtime;

struct Channel::Ring {
  static constexpr size_t numChunks = 2;
  static constexpr size_t chunkBytes = fileBytes / numChunks - 128;

  struct Chunk {
    /// Of the whole message.
    size_t count;
    ncclDataType_t type;
    alignas(64) std::byte data[chunkBytes];
  };

  alignas(64) std::atomic<uint64_t> sent;
  alignas(64) std::atomic<uint64_t> received;
  Chunk chunks[numChunks];
};

Channel::Channel(Peers &peers, int peer, size_t offset)
    : peers(peers), peer(peer), ring(peers.getFile().map(offset, fileBytes)) {
  static_assert(sizeof(Ring) <= fileBytes);
  peers.getFile().commit(offset, fileBytes);
}

Channel::Ring &Channel::getRing() const {
  return *reinterpret_cast<Ring *>(ring.get());
}

bool Channel::canAdvance(const Transfer &transfer) const {
  uint64_t filled = getRing().sent - getRing().received;
  return transfer.isSend ? filled < Ring::numChunks : filled > 0;
}

void Channel::advance(Transfer &transfer) {
  peers.checkNotAborted();
  auto &position = transfer.isSend ? getRing().sent : getRing().received;
  Ring::Chunk &chunk = getRing().chunks[position % Ring::numChunks];
  size_t total = transfer.count * sizeOf(transfer.type);
  size_t bytes = std::min(Ring::chunkBytes, total - transfer.movedBytes);
  std::byte *data = transfer.data + transfer.movedBytes;
  if (transfer.isSend) {
    chunk.count = transfer.count;
    chunk.type = transfer.type;
    std::copy_n(data, bytes, chunk.data);
  } else {
    if (chunk.count != transfer.count || chunk.type != transfer.type)
      peers.abort(concat("rank ", peers.getRank(), " receives ", transfer.count,
                         " x ", nameOf(transfer.type), ", but rank ", peer,
                         " sends ", chunk.count, " x ", nameOf(chunk.type)));
    std::copy_n(chunk.data, bytes, data);
  }
  ++position;
  peers.wake(peer);
  transfer.movedBytes += bytes;
  transfer.isDone = transfer.movedBytes == total;
}

/// The first unfinished transfer in each direction of each channel.
static std::vector<Transfer *> findActive(std::span<Transfer> transfers) {
  std::vector<Transfer *> active;
  for (Transfer &transfer : transfers) {
    auto blocks = [&](const Transfer *earlier) {
      return earlier->channel == transfer.channel &&
             earlier->isSend == transfer.isSend;
    };
    if (!transfer.isDone && std::ranges::none_of(active, blocks))
      active.push_back(&transfer);
  }
  return active;
}

void Channel::complete(std::span<Transfer> transfers) {
  auto isReady = [](const Transfer *transfer) {
    return transfer->channel->canAdvance(*transfer);
  };
  for (auto active = findActive(transfers); !active.empty();
       active = findActive(transfers)) {
    const Channel &first = *active.front()->channel;
    first.peers.await(first.peer, first.peers.getTimeout(),
                      [&] { return std::ranges::any_of(active, isReady); });
    for (Transfer *transfer : active)
      while (!transfer->isDone && isReady(transfer))
        transfer->channel->advance(*transfer);
  }
}

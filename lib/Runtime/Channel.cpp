//===- Channel.cpp - Messages from one rank to another --------------------===//

#include "Channel.h"

#include "Error.h"
#include "Reduce.h"

#include <algorithm>

using namespace dtensor::runtime;

namespace {

class SharedChannel final : public Channel {
public:
  SharedChannel(Peers &peers, int peer, size_t offset)
      : Channel(peers, peer, sizeof(Chunk::data)),
        memory(peers.getFile().map(offset, fileBytes)),
        chunks(reinterpret_cast<Chunk *>(memory.get())) {
    static_assert(numChunks * sizeof(Chunk) <= fileBytes);
    peers.getFile().commit(offset, fileBytes);
  }

private:
  static constexpr size_t numChunks = 4;

  struct Chunk {
    std::atomic<uint64_t> isFull;
    Header header;
    alignas(64) std::byte data[fileBytes / numChunks - 64];
  };

  bool canAdvance(bool isSend) const override {
    const Chunk &chunk = chunks[(isSend ? numSent : numReceived) % numChunks];
    return chunk.isFull.load(std::memory_order_acquire) != isSend;
  }

  void send(const Header &header, std::span<const std::byte> data) override {
    Chunk &chunk = chunks[numSent++ % numChunks];
    chunk.header = header;
    std::copy_n(data.data(), data.size(), chunk.data);
    handOver(chunk, /*isFull=*/true);
  }

  Header receive(std::span<std::byte> data) override {
    Chunk &chunk = chunks[numReceived++ % numChunks];
    Header header = chunk.header;
    std::copy_n(chunk.data, data.size(), data.data());
    handOver(chunk, /*isFull=*/false);
    return header;
  }

  void handOver(Chunk &chunk, bool isFull) {
    chunk.isFull.store(isFull, std::memory_order_release);
    peers.wake({&peer, 1});
  }

  Mapping memory;
  Chunk *chunks;
  size_t numSent = 0, numReceived = 0;
};

class NetworkChannel final : public Channel {
public:
  NetworkChannel(Peers &peers, int peer, size_t stream)
      : Channel(peers, peer, Network::maxDataBytes),
        network(*peers.getNetworkTo(peer)), stream(stream) {}

private:
  bool canAdvance(bool isSend) const override {
    return isSend ? network.isFlushed(peer) : network.hasMessage(peer, stream);
  }

  void send(const Header &header, std::span<const std::byte> data) override {
    network.send(peer, stream, std::as_bytes(std::span(&header, 1)), data);
  }

  Header receive(std::span<std::byte> data) override {
    Header header = {};
    network.receive(peer, stream, std::as_writable_bytes(std::span(&header, 1)),
                    data);
    return header;
  }

  void flush() override {
    peers.await({&peer, 1}, peers.getTimeout(),
                [&](size_t) { return network.isFlushed(peer); });
  }

  Network &network;
  size_t stream;
};

} // namespace

std::unique_ptr<Channel> Channel::open(Peers &peers, int peer, size_t offset) {
  if (peers.getNetworkTo(peer))
    return std::make_unique<NetworkChannel>(peers, peer, offset);
  return std::make_unique<SharedChannel>(peers, peer, offset);
}

void Channel::advance(Transfer &transfer) {
  peers.checkNotAborted();
  size_t total = transfer.count * sizeOf(transfer.type);
  std::span chunk(transfer.data + transfer.movedBytes,
                  std::min(chunkBytes, total - transfer.movedBytes));
  Header ours{transfer.count, transfer.type};
  auto describe = [](const Header &header) {
    return concat(header.count, " x ",
                  nameOf(static_cast<ncclDataType_t>(header.type)));
  };
  if (transfer.isSend)
    send(ours, chunk);
  else if (Header theirs = receive(chunk); theirs != ours)
    peers.abort(concat(peers.nameOf(peers.getRank()), " receives ",
                       describe(ours), ", but ", peers.nameOf(peer), " sends ",
                       describe(theirs)));
  transfer.movedBytes += chunk.size();
  transfer.isDone = transfer.movedBytes == total;
}

/// The first unfinished transfer in each direction of each channel.
static void findActive(std::span<Transfer> transfers,
                       std::vector<Transfer *> &active) {
  active.clear();
  for (Transfer &transfer : transfers) {
    auto blocks = [&](const Transfer *earlier) {
      return earlier->channel == transfer.channel &&
             earlier->isSend == transfer.isSend;
    };
    if (!transfer.isDone && std::ranges::none_of(active, blocks))
      active.push_back(&transfer);
  }
}

void Channel::complete(std::span<Transfer> transfers) {
  // Kept, so that a steady step allocates nothing.
  static thread_local std::vector<Transfer *> active;
  static thread_local std::vector<int> awaited;
  auto isReady = [](const Transfer *transfer) {
    return transfer->channel->canAdvance(transfer->isSend);
  };
  for (findActive(transfers, active); !active.empty();
       findActive(transfers, active)) {
    Peers &peers = active.front()->channel->peers;
    awaited.clear();
    for (const Transfer *transfer : active)
      if (&transfer->channel->peers == &peers)
        awaited.push_back(transfer->channel->peer);
    peers.await(awaited, peers.getTimeout(),
                [&](size_t) { return std::ranges::any_of(active, isReady); });
    for (Transfer *transfer : active)
      while (!transfer->isDone && isReady(transfer))
        transfer->channel->advance(*transfer);
  }
  for (const Transfer &transfer : transfers)
    if (transfer.isSend)
      transfer.channel->flush();
}

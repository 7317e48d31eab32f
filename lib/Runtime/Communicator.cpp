//===- Communicator.cpp - Collectives in shared memory --------------------===//

#include "Communicator.h"

#include "Error.h"
#include "Reduce.h"

#include <algorithm>
#include <atomic>

using namespace dtensor::runtime;

/// Above this many bytes, and two ranks, it pays to spend a second round so
/// that each rank only reduces a share of the elements.
static constexpr size_t sharedReductionBytes = 8 << 10;
static constexpr size_t cacheLine = 64;

enum class Communicator::Kind : uint32_t {
  AllReduce,
  ReduceScatter,
  AllGather,
  AllToAll,
  Meeting,
  Failure,
};

/// What all ranks must agree on.
struct Communicator::Call {
  size_t getBytes() const { return count * sizeOf(type); }
  bool operator==(const Call &) const = default;

  Kind kind;
  size_t count;
  ncclDataType_t type = ncclUint8;
  ncclRedOp_t op = ncclSum;
};

struct Communicator::Slot {
  std::atomic<uint64_t> round;
  Call call;
  alignas(cacheLine) std::byte data[slotBytes];
};

std::string Communicator::describe(const Call &call) {
  std::string data = concat(call.count, " x ", nameOf(call.type));
  switch (call.kind) {
  case Kind::AllReduce:
    return concat("calls all_reduce(", data, ", ", nameOf(call.op), ")");
  case Kind::ReduceScatter:
    return concat("calls reduce_scatter(", data, ", ", nameOf(call.op), ")");
  case Kind::AllGather:
    return concat("calls all_gather(", data, ")");
  case Kind::AllToAll:
    return concat("calls all_to_all(", data, ")");
  case Kind::Meeting:
    return "is between programs";
  case Kind::Failure:
    break;
  }
  return concat("has failed at site ", call.count, " of its program");
}

// The slots come first, then a channel for each ordered pair of ranks.
size_t Communicator::bytesFor(size_t size) {
  return SharedFile::roundUp(2 * size * sizeof(Slot)) +
         size * size * Channel::fileBytes;
}

Communicator::Communicator(Peers &peers, std::vector<int> ranks, size_t offset)
    : peers(peers), members(std::move(ranks)),
      rank(static_cast<int>(std::ranges::find(members, peers.getRank()) -
                            members.begin())),
      fileOffset(offset), inboxes(members.size()) {
  size_t bytes = 2 * members.size() * sizeof(Slot);
  peers.getFile().commit(offset, bytes);
  slots = peers.getFile().map(offset, bytes);
}

Channel &Communicator::getChannel(int sender, int receiver) {
  size_t size = members.size();
  int peer = sender == rank ? receiver : sender;
  if (peer < 0 || static_cast<size_t>(peer) >= size)
    fail("a communicator of ", size, " ranks has no rank ", peer);
  size_t index = sender * size + receiver;
  size_t offset =
      fileOffset + bytesFor(size) - (index + 1) * Channel::fileBytes;
  return channels.try_emplace(index, peers, members[peer], offset)
      .first->second;
}

Communicator::Slot &Communicator::getSlot(size_t member,
                                          uint64_t ofRound) const {
  return reinterpret_cast<Slot *>(slots.get())[2 * member + ofRound % 2];
}

std::byte *Communicator::getOutbox() const {
  // After a failure, a slower rank may still be reading this slot.
  peers.checkNotAborted();
  return getSlot(rank, round + 1).data;
}

void Communicator::exchange(const Call &call, size_t offset) {
  exchange(call, offset, peers.getTimeout());
}

void Communicator::exchange(const Call &call, size_t offset, Seconds limit) {
  Slot &mine = getSlot(rank, ++round);
  mine.call = call;
  mine.round = round;
  for (int member : members)
    peers.wake(member);

  for (size_t i = 0; i < members.size(); ++i) {
    const Slot &slot = getSlot(i, round);
    peers.await(members[i], limit, [&] { return slot.round == round; });
    if (slot.call != call)
      peers.abort(concat("rank ", members[rank], " ", describe(call),
                         ", but rank ", members[i], " ", describe(slot.call)));
    inboxes[i] = slot.data + offset;
  }
}

/// Calls `body(offset, bytes)` for each chunk. An empty message has one too, so
/// that a rank with another count is noticed.
template <typename Body>
static void forEachChunk(size_t total, size_t chunk, Body body) {
  for (size_t offset = 0; offset == 0 || offset < total; offset += chunk)
    body(offset, std::min(chunk, total - offset));
}

void Communicator::allReduce(const std::byte *send, std::byte *receive,
                             size_t count, ncclDataType_t type,
                             ncclRedOp_t op) {
  Call call{Kind::AllReduce, count, type, op};
  size_t element = sizeOf(type), size = members.size();
  forEachChunk(call.getBytes(), slotBytes, [&](size_t offset, size_t bytes) {
    std::copy_n(send + offset, bytes, getOutbox());
    if (size <= 2 || bytes <= sharedReductionBytes) {
      exchange(call);
      reduce(type, op, inboxes, receive + offset, bytes / element);
      return;
    }
    auto begin = [&](size_t i) { return bytes / element * i / size * element; };
    auto share = [&](size_t i) { return begin(i + 1) - begin(i); };
    exchange(call, begin(rank));
    reduce(type, op, inboxes, getOutbox(), share(rank) / element);
    exchange(call);
    for (size_t i = 0; i < size; ++i)
      std::copy_n(inboxes[i], share(i), receive + offset + begin(i));
  });
}

void Communicator::allGather(const std::byte *send, std::byte *receive,
                             size_t count, ncclDataType_t type) {
  Call call{Kind::AllGather, count, type};
  size_t total = call.getBytes();
  forEachChunk(total, slotBytes, [&](size_t offset, size_t bytes) {
    std::copy_n(send + offset, bytes, getOutbox());
    exchange(call);
    for (size_t i = 0; i < members.size(); ++i)
      std::copy_n(inboxes[i], bytes, receive + i * total + offset);
  });
}

template <typename Consume>
void Communicator::scatter(const Call &call, const std::byte *send,
                           Consume consume) {
  static_assert(slotBytes / Peers::maxSize >= cacheLine);
  size_t part = slotBytes / members.size() / cacheLine * cacheLine;
  size_t total = call.getBytes();
  forEachChunk(total, part, [&](size_t offset, size_t bytes) {
    std::byte *outbox = getOutbox();
    for (size_t i = 0; i < members.size(); ++i)
      std::copy_n(send + i * total + offset, bytes, outbox + i * part);
    exchange(call, rank * part);
    consume(offset, bytes);
  });
}

void Communicator::reduceScatter(const std::byte *send, std::byte *receive,
                                 size_t count, ncclDataType_t type,
                                 ncclRedOp_t op) {
  Call call{Kind::ReduceScatter, count, type, op};
  scatter(call, send, [&](size_t offset, size_t bytes) {
    reduce(type, op, inboxes, receive + offset, bytes / sizeOf(type));
  });
}

void Communicator::allToAll(const std::byte *send, std::byte *receive,
                            size_t count, ncclDataType_t type) {
  Call call{Kind::AllToAll, count, type};
  scatter(call, send, [&](size_t offset, size_t bytes) {
    for (size_t i = 0; i < members.size(); ++i)
      std::copy_n(inboxes[i], bytes, receive + i * call.getBytes() + offset);
  });
}

void Communicator::meet(std::string_view ours, std::vector<std::string> &all) {
  constexpr size_t chunk = slotBytes - sizeof(size_t);
  all.resize(members.size());
  size_t longest = 0;
  for (size_t offset = 0; offset == 0 || offset < longest; offset += chunk) {
    std::byte *outbox = getOutbox();
    *reinterpret_cast<size_t *>(outbox) = ours.size();
    if (offset < ours.size())
      ours.copy(reinterpret_cast<char *>(outbox + sizeof(size_t)), chunk,
                offset);
    exchange({Kind::Meeting, 0});
    for (size_t i = 0; i < all.size(); ++i) {
      size_t length = *reinterpret_cast<const size_t *>(inboxes[i]);
      longest = std::max(longest, length);
      all[i].resize(length);
      if (offset < length)
        std::copy_n(reinterpret_cast<const char *>(inboxes[i] + sizeof(size_t)),
                    std::min(chunk, length - offset), &all[i][offset]);
    }
  }
}

void Communicator::agreeOnFailure(size_t site, Seconds limit) {
  peers.checkNotAborted();
  exchange({Kind::Failure, site}, 0, limit);
}

//===- Communicator.h - Collectives in shared memory ------------*- C++ -*-===//
//
// A collective is a series of rounds. In each, every rank fills a slot of its
// own, publishes it, waits for the others' and reads them. Two slots a rank
// suffice: whoever publishes round r + 1 has finished reading round r.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_COMMUNICATOR_H
#define DTENSOR_LIB_RUNTIME_COMMUNICATOR_H

#include "Channel.h"
#include "Peers.h"

#include <nccl.h>

#include <map>
#include <span>
#include <vector>

namespace dtensor::runtime {

/// Counts and in-place use are as for the NCCL calls of the same names. Every
/// rank gets the same bits.
class Communicator {
public:
  /// Larger messages take several rounds.
  static constexpr size_t slotBytes = 128 << 10;

  /// How much of the shared file a communicator of `size` ranks spans.
  static size_t bytesFor(size_t size);

  /// `members` are ranks of the world, this one among them.
  Communicator(Peers &peers, std::vector<int> members, size_t offset);

  void allReduce(const std::byte *send, std::byte *receive, size_t count,
                 ncclDataType_t type, ncclRedOp_t op);
  void reduceScatter(const std::byte *send, std::byte *receive, size_t count,
                     ncclDataType_t type, ncclRedOp_t op);
  void allGather(const std::byte *send, std::byte *receive, size_t count,
                 ncclDataType_t type);
  void allToAll(const std::byte *send, std::byte *receive, size_t count,
                ncclDataType_t type);

  /// Gathers messages of any lengths.
  void meet(std::string_view ours, std::vector<std::string> &all);

  /// Returns if all ranks report the same `site` within `limit`.
  void agreeOnFailure(size_t site, Seconds limit);

  Channel &getChannelTo(int peer) { return getChannel(rank, peer); }
  Channel &getChannelFrom(int peer) { return getChannel(peer, rank); }

private:
  enum class Kind : uint32_t;
  struct Call;
  struct Slot;

  static std::string describe(const Call &call);
  Slot &getSlot(size_t member, uint64_t ofRound) const;
  Channel &getChannel(int sender, int receiver);

  /// What this rank will publish in the next round.
  std::byte *getOutbox() const;
  /// Does the next round, after which `inboxes` point `offset` bytes into each
  /// rank's slot.
  void exchange(const Call &call, size_t offset = 0);
  void exchange(const Call &call, size_t offset, Seconds limit);

  /// Gives each rank its own part of every rank's `send`, and calls
  /// `consume(offset, bytes)` for each stretch of those parts.
  template <typename Consume>
  void scatter(const Call &call, const std::byte *send, Consume consume);

  Peers &peers;
  std::vector<int> members;
  int rank;
  size_t fileOffset;
  Mapping slots;
  uint64_t round = 0;
  std::vector<const std::byte *> inboxes;
  std::map<size_t, Channel> channels;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_COMMUNICATOR_H

//===- Peers.h - Joining and waiting for the other ranks --------*- C++ -*-===//
//
// Joins a world, and knows whether each other rank is still there. Every wait
// of the transport goes through this class. It ends the wait with an error if
// an awaited rank has died, failed or left, if the wait takes too long, or if
// the caller interrupts it.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_TRANSPORT_PEERS_H
#define DTENSOR_LIB_RUNTIME_TRANSPORT_PEERS_H

#include "Transport/Directory.h"
#include "Transport/Network.h"
#include "Transport/SharedFile.h"
#include "Transport/Sockets.h"

#include <atomic>
#include <mutex>
#include <vector>

namespace dtensor::runtime {

class Peers {
public:
  static constexpr int maxSize = Directory::maxSize;

  /// Returns once all `size` ranks have joined. Ranks on other hosts are
  /// reached through `callbacks`, or over TCP if there is a `store` instead.
  Peers(const std::string &id, int64_t size, int64_t rank, Seconds timeout,
        const DTensorNetwork *callbacks = nullptr,
        const DTensorStore *store = nullptr);
  ~Peers();

  int getSize() const { return size; }
  int getRank() const { return rank; }
  Seconds getTimeout() const { return timeout; }
  /// Any thread may call this. The new timeout also applies to a wait that is
  /// in progress.
  void setTimeout(Seconds newTimeout);
  const SharedFile &getFile() const { return file; }

  bool spansHosts() const { return network != nullptr; }
  /// The way to `peer` if it is on another host, and otherwise null.
  Network *getNetworkTo(int peer) const {
    return isRemote[peer] ? network.get() : nullptr;
  }

  /// Returns a name for messages, such as "rank 5", or "rank 5 on node-b" for a
  /// rank on another host.
  std::string nameOf(int peer) const;
  /// The number in that name.
  int64_t numberOf(int peer) const {
    return numbers.empty() ? peer : numbers[peer];
  }

  /// Reserves `bytes` of the shared file, and returns their offset. Ranks that
  /// make the same calls get the same offsets, without communicating.
  size_t reserve(size_t bytes);

  /// Waits until `isReady(i)` holds for every index i of `awaited`. The rank
  /// `awaited[i]` makes it true with a store to shared memory, and then calls
  /// `wake` in case this rank is asleep.
  template <typename Condition>
  void await(std::span<const int> awaited, Condition isReady) {
    for (size_t i = 0; i < awaited.size(); ++i)
      if (!isReady(i))
        return awaitSlowly({awaited, std::ref(isReady)});
  }
  void wake(std::span<const int> sleepers);

  /// Runs `handshake`, in which a rank that has failed with `cause` learns
  /// whether all ranks have failed alike. Meanwhile a wait lasts five seconds
  /// at most, and an abort gives `cause` to the other ranks as its reason.
  void handshakeOnFailure(const std::string &cause,
                          const std::function<void()> &handshake);

  /// Aborts the world, and fails with `reason`. Every later exchange fails too,
  /// and so does each rank that waits for this one. Any thread may call this
  /// function and the public ones below it.
  [[noreturn]] void abort(const std::string &reason);
  /// Tells the other ranks that this one has left, and closes the network.
  void leave();
  /// Fails if this rank has aborted or left, or if `checkCaller` does.
  void checkNotAborted() const;

  /// Whether this is the copy that a forked child has inherited. The child is
  /// not the rank, so it must neither communicate nor leave.
  bool isInherited() const;
  /// Fails in a forked child, and in an interrupt handler that was called
  /// during a wait.
  void checkCaller() const;

  /// Each returns a message about the first rank that is gone, or an empty
  /// string. `findFailure` counts only ranks that have aborted, and
  /// `findAbsence` also those that have died or left.
  std::string findFailure() const;
  std::string findAbsence() const;
  /// Returns why `peer` will send nothing more, or an empty string if it still
  /// may.
  std::string describeAbsence(int peer) const;

private:
  using State = Directory::State;

  struct Wait {
    /// The index of the first rank that is not ready, or the number of ranks.
    size_t findMissing() const;

    std::span<const int> awaited;
    std::function<bool(size_t)> isReady;
    /// Whether the wait also fails if a rank leaves after becoming ready, while
    /// another is not ready yet.
    bool needsAll = false;
  };

  Directory &getDirectory() const {
    return *reinterpret_cast<Directory *>(directory.get());
  }
  Directory::Entry &getEntry(int peer) const {
    return getDirectory().entries[peer];
  }
  void join(const std::string &id, const DTensorNetwork *callbacks);
  /// Fails if the caller has interrupted a wait that began at `start`, or if it
  /// has timed out. It is for waits on sockets, which `awaitSlowly` cannot
  /// make.
  void checkDeadline(std::chrono::steady_clock::time_point start,
                     const std::string &awaited) const;
  void enterDirectory();
  void awaitArrivals(const DTensorNetwork *callbacks);
  void openNetwork(const DTensorNetwork &callbacks);
  void announce(State state);
  /// Announces that this rank has aborted or left. Only the first call has an
  /// effect.
  void stop(State state, const std::string &reason);

  void awaitSlowly(const Wait &wait);
  void sleepUntilReady(const Wait &wait);
  Seconds getWaitLimit();
  /// Returns a message about a rank that is gone although `wait` still needs
  /// it, or an empty string.
  std::string findNeededAbsence(const Wait &wait) const;
  /// Follows the chain of waits from `peer`, and returns a text such as "rank
  /// 1, which waits for rank 2".
  std::string describeDelay(int peer);

  int size;
  int rank;
  std::atomic<Seconds> timeout;
  uint64_t process;
  std::vector<int64_t> numbers;
  std::vector<std::string> hosts;
  std::vector<bool> isRemote;
  SharedFile file;
  Mapping directory;
  size_t reserved = 0;
  std::optional<Sockets> sockets;
  std::unique_ptr<Network> network;

  std::mutex stopping, closing;
  /// Whether this rank has aborted or left. `stopReason` is set before this is,
  /// and never changes afterwards, so reading it needs no lock.
  std::atomic<bool> isStopped = false;
  std::string stopReason;
  /// The `cause` of `handshakeOnFailure`, while that runs. `stopping` guards
  /// it.
  std::string ownFailure;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_TRANSPORT_PEERS_H

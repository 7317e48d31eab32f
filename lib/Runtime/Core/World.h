//===- World.h - The ranks of one mesh --------------------------*- C++ -*-===//
//
// A world is this rank's view of the processes of one mesh. It owns the host
// communicators, which all programs that run on it share, and has the small
// collectives with which the runtime keeps the ranks in step.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CORE_WORLD_H
#define DTENSOR_LIB_RUNTIME_CORE_WORLD_H

#include "Transport/Communicator.h"

#include <functional>
#include <mutex>

namespace dtensor::runtime {

/// The position along each axis of the `rank`th rank, in row-major order.
std::vector<int64_t> coordinatesIn(std::span<const int64_t> mesh, int64_t rank);

/// Returns all groups of ranks that differ only along `axes`, in row-major
/// order of the other axes. On a 2 x 2 mesh, axis 1 gives {0, 1} and {2, 3}.
std::vector<std::vector<int>> groupsAlong(std::span<const int64_t> mesh,
                                          std::span<const size_t> axes);

/// The ranks that differ from `rank` only along `axes` of `mesh`, ascending.
std::vector<int> groupOf(std::span<const int64_t> mesh,
                         std::span<const size_t> axes, int rank);

class World {
public:
  World(const std::string &id, int64_t size, int64_t rank, Seconds timeout,
        const DTensorNetwork *network = nullptr,
        const DTensorStore *store = nullptr);

  /// An id that no other world on this host has.
  static std::string makeId();
  /// A world of this process alone.
  static std::unique_ptr<World> makeSolitary();

  int getSize() const { return peers.getSize(); }
  int getRank() const { return peers.getRank(); }

  /// Held while a thread communicates. It is recursive because a fallback
  /// handler may run another program.
  std::recursive_mutex &getMutex() { return mutex; }

  Peers &getPeers() { return peers; }
  Communicator &getEveryone() { return *everyone; }

  /// The state that a target shares among all programs of a world. It is
  /// destroyed before the world. The GPU's is the Device of CUDA/Device.h.
  struct TargetState {
    virtual ~TargetState() = default;
  };
  /// Null until a target stores its state here.
  std::unique_ptr<TargetState> &getTargetState() { return targetState; }

  /// See dtensorWorldSetFailureHandler. Any thread may call these two.
  using FailureHandler = std::function<void(const char *reason)>;
  void setFailureHandler(FailureHandler handler);
  FailureHandler getFailureHandler();

  /// Returns 0, 1, 2 and so on. Ranks that create the same instances in the
  /// same order thus give them the same numbers.
  int64_t takeNumber() { return numbersTaken++; }

  /// Returns every rank's value, in rank order. All ranks call this together.
  template <typename T>
  std::vector<T> gather(const T &ours) {
    std::vector<T> all(getSize());
    everyone->allGather(reinterpret_cast<const std::byte *>(&ours),
                        reinterpret_cast<std::byte *>(all.data()), sizeof(T),
                        ncclUint8);
    return all;
  }

  /// Returns every rank's message, in rank order; they are valid until the next
  /// rendezvous. The lengths may differ, so any rendezvous pairs with any
  /// other, and the world stays usable even if the messages show that the ranks
  /// disagree. A short message takes one round and no allocation.
  std::span<const std::string> rendezvous(std::string_view ours) {
    everyone->rendezvous(ours, messages);
    return messages;
  }

  /// Lets all ranks learn whether any has a problem. Returns `ours` if it is
  /// not empty. Otherwise returns the problem of the lowest rank that has one,
  /// with that rank's name, or an empty string.
  std::string shareProblem(const std::string &ours);

  /// Runs `body` on every rank, and fails on all of them if it fails on any.
  void together(const std::function<void()> &body);

  /// Returns the communicator of the ranks that differ from this one only along
  /// `axes` of `mesh`. All ranks of the world call this together.
  Communicator &getCommunicator(std::span<const int64_t> mesh,
                                std::span<const size_t> axes);

private:
  Peers peers;
  std::recursive_mutex mutex;
  /// Keyed by the group that rank 0 is in, which determines all the other
  /// groups. So all ranks agree on whether a communicator exists already.
  std::map<std::vector<int>, Communicator> communicators;
  Communicator *everyone = nullptr;
  int64_t numbersTaken = 0;
  std::vector<std::string> messages;
  std::mutex handlerMutex;
  FailureHandler failureHandler;
  /// Declared last, so that it is destroyed first: its watchdog thread uses the
  /// other fields.
  std::unique_ptr<TargetState> targetState;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CORE_WORLD_H

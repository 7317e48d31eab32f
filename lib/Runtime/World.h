//===- World.h - The ranks of one mesh, on one host -------------*- C++ -*-===//
//
// A world owns the communicators, which all programs that run on it share.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_WORLD_H
#define DTENSOR_LIB_RUNTIME_WORLD_H

#include "Communicator.h"

#include <mutex>

namespace dtensor::runtime {

/// The position along each axis of the `rank`th rank, in row-major order.
std::vector<int64_t> coordinatesIn(std::span<const int64_t> mesh, int64_t rank);

class World {
public:
  World(const std::string &id, int64_t size, int64_t rank, Seconds timeout);

  int getSize() const { return peers.getSize(); }
  int getRank() const { return peers.getRank(); }

  /// Held while a thread communicates. A fallback may run another program.
  std::recursive_mutex &getMutex() { return mutex; }

  Communicator &getEveryone() { return *everyone; }

  /// The ranks that differ from this one only along `axes` of `mesh`. All ranks
  /// of the world call this together.
  Communicator &getCommunicator(std::span<const int64_t> mesh,
                                std::span<const size_t> axes);

  /// Called by a rank whose program ended early at `site`. If all ranks did,
  /// they are still in step. If not, the others fail instead of waiting.
  void reportFailure(size_t site);

private:
  Peers peers;
  std::recursive_mutex mutex;
  /// By the group of rank 0, which determines all the other groups.
  std::map<std::vector<int>, Communicator> communicators;
  Communicator *everyone = nullptr;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_WORLD_H

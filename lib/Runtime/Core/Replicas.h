//===- Replicas.h - Comparing the replicas of arguments ---------*- C++ -*-===//
//
// What the CPU and the GPU share of dtensor/Runtime/Replicas.h. In a run's
// handshake, each rank states a word for each replica. If the ranks that hold a
// replica state the same nonzero word, it is equal. The others are *suspects*,
// and the ranks exchange their fingerprints. Every rank sees all words and all
// fingerprints, so all reach the same verdict.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CORE_REPLICAS_H
#define DTENSOR_LIB_RUNTIME_CORE_REPLICAS_H

#include "Core/Manifest.h"
#include "Core/World.h"
#include "Support/Error.h"
#include "Support/Fingerprint.h"
#include "dtensor/Runtime/Replicas.h"

#include <cstring>

namespace dtensor::runtime {

struct Replica {
  size_t argument;
  DTensorElementType type;
  DTensorRole role;
  std::string name, advice;
  /// For each rank, the first rank that must hold the same values as it.
  std::vector<int> firstHolders;
};

/// Fails if one of `replicas` is no argument of `manifest`.
std::vector<Replica> readReplicas(const Manifest &manifest,
                                  std::span<const DTensorReplica> replicas);

/// The same array of `T` in the message of each rank.
template <typename T>
class Stated {
public:
  /// The arrays begin `offset` bytes into the messages' notes.
  explicit Stated(std::span<const std::string> messages, size_t offset = 0)
      : messages(messages), start(messages[0].find('\0') + 1 + offset) {}

  T get(size_t rank, size_t index) const {
    size_t at = start + index * sizeof(T);
    if (at + sizeof(T) > messages[rank].size())
      throw Disagreement("the ranks compare different replicas");
    T value;
    std::memcpy(&value, &messages[rank][at], sizeof(T));
    return value;
  }

private:
  std::span<const std::string> messages;
  size_t start;
};

/// Appends `values` to a note, for `Stated` to read.
template <typename T>
void state(std::string &note, std::span<const T> values) {
  note.append(reinterpret_cast<const char *>(values.data()),
              values.size_bytes());
}

/// A replica that the words do not show to be equal, and this rank's data.
struct Suspect {
  const Replica *replica;
  Elements held;
};

/// Decides whether replicas differ by more than rounding explains.
class Tolerance {
public:
  explicit Tolerance(bool isGpu) : isGpu(isGpu) {}

  /// Returns a message if the fingerprints at `index` differ, or else an empty
  /// string. `when` completes "ranks 0 and 1 hold different values".
  std::string judge(const Replica &replica,
                    const Stated<Fingerprint> &fingerprints, size_t index,
                    const Peers &peers, std::string_view when = {});

  /// Notes that a backward has run, after which parameters may drift.
  void beginTraining() { mayDrift = isGpu; }

private:
  bool areClose(const Replica &replica, const Fingerprint &a,
                const Fingerprint &b);

  bool isGpu, mayDrift = false;
  /// By a parameter's name, the largest distance between its replicas that has
  /// been accepted, as a root mean square.
  std::map<std::string, double> drifts;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CORE_REPLICAS_H

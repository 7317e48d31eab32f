//===- Peers.h - Meeting and waiting for the other ranks --------*- C++ -*-===//
//
// Every wait of the transport goes through this class, which ends it with an
// error if the awaited rank has died, failed or left, or takes too long.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_PEERS_H
#define DTENSOR_LIB_RUNTIME_PEERS_H

#include "SharedFile.h"

#include <chrono>
#include <cstdint>
#include <string>

namespace dtensor::runtime {

using Seconds = std::chrono::duration<double>;

class Peers {
public:
  static constexpr int maxSize = 1024;

  /// Returns once all `size` ranks have joined.
  Peers(const std::string &id, int64_t size, int64_t rank, Seconds timeout);
  ~Peers();

  int getSize() const { return size; }
  int getRank() const { return rank; }
  Seconds getTimeout() const { return timeout; }
  const SharedFile &getFile() const { return file; }

  /// The offset of `bytes` of the file that nothing uses yet. Ranks that make
  /// the same calls get the same offsets.
  size_t reserve(size_t bytes);

  /// Waits until `isReady()`, which `peer` brings about with a sequentially
  /// consistent store followed by `wake`.
  template <typename Condition>
  void await(int peer, Seconds limit, Condition isReady) {
    if (isReady())
      return;
    awaitSlowly(
        peer, limit,
        [](void *condition) {
          return (*static_cast<Condition *>(condition))();
        },
        &isReady);
  }
  void wake(int peer);

  /// Fails with `reason`. The ranks are out of step from now on, so every later
  /// exchange fails too, and so does each rank that waits for this one.
  [[noreturn]] void abort(const std::string &reason);
  void checkNotAborted() const;

  /// Why some rank has aborted, or is gone for any reason; otherwise nothing.
  /// Any thread may ask.
  std::string findFailure() const;
  std::string findAbsence() const;

private:
  enum class State : uint32_t { Absent, Present, Left, Aborted };
  struct Member;
  struct Directory;

  Directory &getDirectory() const;
  Member &getMember(int peer) const;
  void join();
  void announce(State state);
  void awaitSlowly(int peer, Seconds limit, bool (*isReady)(void *),
                   void *condition);
  /// Why `peer` will send nothing more, or nothing if it still may.
  std::string describeAbsence(int peer) const;

  int size;
  int rank;
  Seconds timeout;
  SharedFile file;
  Mapping directory;
  size_t reserved = 0;
  std::string abortReason;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_PEERS_H

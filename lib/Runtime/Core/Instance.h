//===- Instance.h - A program on one rank -----------------------*- C++ -*-===//
//
// The part of running a program that the CPU and the GPU share: symbolic sizes,
// checks of the buffers, the handshake before each run, and the caller's
// handlers. CpuInstance and GpuInstance add the rest.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CORE_INSTANCE_H
#define DTENSOR_LIB_RUNTIME_CORE_INSTANCE_H

#include "Core/BufferChecker.h"
#include "Core/Program.h"
#include "Core/Regions.h"
#include "Core/Replicas.h"
#include "Core/World.h"
#include "Support/Error.h"
#include "dtensor/Runtime/Runtime.h"

namespace dtensor::runtime {

class Instance {
public:
  Instance(const Instance &) = delete;
  Instance &operator=(const Instance &) = delete;
  virtual ~Instance() = default;

  const Manifest &getManifest() const { return program.getManifest(); }
  World *getWorld() const { return world; }

  void setFallbackHandler(DTensorFallbackHandler newHandler, void *data) {
    handler = newHandler;
    handlerData = data;
  }

  void setStageHandler(int32_t (*newHandler)(void *, int64_t), void *data) {
    stageHandler = newHandler;
    stageData = data;
  }
  void beginStage(int64_t stage);

  /// Returns a copy of `*call` that has every field. A program of format 1
  /// passes a shorter struct, and the fields that it lacks become 0.
  DTensorAttention upgrade(const DTensorAttention *call) const;

  /// See dtensorInstanceCompareReplicas.
  void compareReplicas(std::span<const DTensorReplica> newReplicas,
                       std::span<const uint64_t> newStamps);

  /// See dtensorInstanceRegionBytes and dtensorInstanceProvideRegion.
  int64_t getRegionBytes(int64_t index);
  void provideRegion(int64_t index, void *memory, int64_t bytes);

  virtual void setSizes(std::span<const int64_t> newSizes);
  virtual void run(std::span<void *const> buffers) = 0;
  void runFallback(int64_t id, std::span<const DTensorBuffer> buffers);

protected:
  /// `world` may be null if the program has one rank.
  Instance(const Program &program, World *world);

  std::recursive_mutex &getMutex() { return world ? world->getMutex() : mutex; }

  /// Whether the caller gives some results their addresses during the run.
  bool hasStageHandler() const { return stageHandler != nullptr; }

  /// Calls a handler of the caller's. If that returns nonzero, fails with the
  /// reason that it gave to dtensorSetLastError.
  template <typename Handler, typename... Arguments>
  static void callHandler(const char *kind, Handler call,
                          Arguments... arguments) {
    lastError.clear();
    if (int32_t status = call(arguments...))
      fail(lastError.empty()
               ? concat("the ", kind, " handler returned ", status)
               : lastError);
  }

  /// Returns a frame with the fields that are the same on both targets. Calls
  /// `refuse` if the buffers are wrong or the sizes have not been set.
  DTensorFrame makeFrame(std::span<void *const> buffers);

  /// Like `makeFrame`, without the checks, for a run that only measures.
  DTensorFrame makeUncheckedFrame(std::span<void *const> buffers);

  /// Each rank begins each run with one of these two; see Agreement.h.
  /// `handshake` sends `note`, and returns all ranks' messages, or none if this
  /// rank is alone.
  /// `refuse` fails with `reason`, and tells the other ranks that this one will
  /// not run.
  std::span<const std::string> handshake();
  [[noreturn]] void refuse(const std::string &reason);

  /// Returns the replicas that `words` do not show to be equal.
  std::vector<Suspect> findSuspects(const Stated<uint64_t> &words,
                                    std::span<void *const> buffers) const;
  size_t getBytes(const Replica &replica) const {
    return bufferChecker.getBytes(replica.argument);
  }

  /// Shared, since a comparison on a GPU may outlive the instance.
  std::shared_ptr<const std::vector<Replica>> replicas;
  /// The caller's array, with an element for each of `replicas`.
  std::span<const uint64_t> stamps;
  /// A field, so that a handshake allocates nothing.
  std::string note;

  const Program &program;
  World *world;
  std::vector<int64_t> sizes;
  /// The workspace that the program needs for `sizes`, without its regions.
  size_t workspaceBytes;
  Regions regions{getManifest()};
  /// Whether the ranks must tell each other about failed checks after a run.
  /// That is so if there are several, and any rank's program checks its data.
  bool sharesChecks = false;

private:
  void describeIntent();

  /// A world of one rank, made if the caller passed none although the program
  /// needs communicators.
  std::unique_ptr<World> ownWorld;
  std::vector<int64_t> coordinates, extents;
  BufferChecker bufferChecker;
  /// Names this instance in the handshake. It is the same on all ranks, and
  /// unique in the world.
  int64_t number = 0;
  /// What this rank says in the handshake, as in "runs program 3 with n = 8".
  std::string intent;
  DTensorFallbackHandler handler = nullptr;
  void *handlerData = nullptr;
  int32_t (*stageHandler)(void *, int64_t) = nullptr;
  void *stageData = nullptr;
  /// Serializes the calls on this instance if it has no world. Otherwise the
  /// world's mutex does.
  std::recursive_mutex mutex;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CORE_INSTANCE_H

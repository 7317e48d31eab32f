//===- Instance.h - A program on one rank -----------------------*- C++ -*-===//
//
// Holds all that a call needs, so that a call allocates nothing.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_INSTANCE_H
#define DTENSOR_LIB_RUNTIME_INSTANCE_H

#include "Program.h"
#include "World.h"
#include "dtensor/Runtime/Runtime.h"

namespace dtensor::runtime {

class Instance {
public:
  /// `world` may be null if the program has one rank.
  Instance(const Program &program, World *world);

  void setFallbackHandler(DTensorFallbackHandler newHandler, void *data) {
    handler = newHandler;
    handlerData = data;
  }

  void setSizes(std::span<const int64_t> newSizes);
  void run(void *const *buffers, int64_t numBuffers);
  void runFallback(int64_t id, const DTensorBuffer *buffers,
                   int64_t numBuffers) const;

private:
  Site getSite(size_t index) const;
  std::string shareFailedCheck(const std::string &ours);
  [[noreturn]] void reportFailedCall(size_t index);

  const Program &program;
  /// Stands in for a null world, if the program wants communicators.
  std::unique_ptr<World> ownWorld;
  World *world;
  std::vector<int64_t> coordinates;
  std::vector<void *> communicators;
  std::vector<int64_t> sizes, extents;
  Mapping workspace;
  size_t workspaceBytes = 0;
  /// Whether any rank's program checks its data.
  bool sharesChecks = false;
  DTensorFallbackHandler handler = nullptr;
  void *handlerData = nullptr;
  /// Guards the workspace where there is no world whose mutex does.
  std::recursive_mutex mutex;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_INSTANCE_H

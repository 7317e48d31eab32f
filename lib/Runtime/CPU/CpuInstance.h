//===- CpuInstance.h - A CPU program on one rank ----------------*- C++ -*-===//
//
// Runs a CPU program on the calling thread, with the host transport for its
// collectives. Each run takes a workspace from the pool of Workspace.h.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CPU_CPUINSTANCE_H
#define DTENSOR_LIB_RUNTIME_CPU_CPUINSTANCE_H

#include "CPU/Threads.h"
#include "Core/Instance.h"

namespace dtensor::runtime {

class CpuInstance final : public Instance {
public:
  CpuInstance(const Program &program, World *world);
  ~CpuInstance() override;

  void setSizes(std::span<const int64_t> newSizes) override;
  void setThreads(int64_t count);
  void run(std::span<void *const> buffers) override;

private:
  /// Does the handshake, and throws `Disagreement` if replicas differ.
  void agreeOnRun(std::span<void *const> buffers);
  /// Grows the pooled workspace now, so that a lack of memory is reported here
  /// and not while other ranks are waiting in a run.
  void reserveWorkspace();
  [[noreturn]] void reportFailedCall(int64_t index);

  std::vector<void *> communicators;
  int64_t numThreads = getDefaultThreads();
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CPU_CPUINSTANCE_H

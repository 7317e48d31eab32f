//===- Device.h - What a world's GPU programs share -------------*- C++ -*-===//
//
// The GPU of one world: its streams, libraries and NCCL communicators, and each
// program's kernels and constants. The device owns these, and not the
// instances, because runs in flight may still use them. So destroying an
// instance does not have to wait for the GPU, and a check that fails afterwards
// is still reported.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_CUDA_DEVICE_H
#define DTENSOR_LIB_RUNTIME_CUDA_DEVICE_H

#include "CUDA/CommandGraph.h"
#include "CUDA/GpuReplicas.h"
#include "CUDA/Libraries/Libraries.h"
#include "CUDA/Nccl/NcclCommunicators.h"
#include "CUDA/Nccl/RegisteredMemory.h"
#include "CUDA/Peers/PeerGroups.h"
#include "Core/Program.h"

#include <list>
#include <optional>

namespace dtensor::runtime {

/// What one program has loaded onto the device.
struct DeviceProgram {
  /// Points `frame` at the program's constants, events, kernels and handles.
  void describe(DTensorFrame &frame) const;

  cuda::Library library;
  std::vector<void *> kernels;
  /// Whether the kernels wait for their inputs themselves; see CommandIssuer.h.
  bool kernelsWait = false;
  cuda::Memory constants;
  std::vector<cuda::Event> events;
  std::vector<void *> eventHandles;
  cublasLtHandle_t blas = nullptr;
  size_t blasWorkspaceBytes = DTENSOR_MIN_BLAS_WORKSPACE;
  /// What a run needs for Queue::getArrivals.
  size_t arrivalBytes = 0;
  /// The memory of DTensorFrame::failedCheck, and the sites that its value
  /// indexes. Both are empty if the program has no checks.
  cuda::HostMemory failedCheck;
  std::vector<Site> sites;
  PeerProgram peers;

  /// The program stays loaded while it has an instance, and for ever once the
  /// caller has captured it into a CUDA graph, which may be launched at any
  /// time.
  bool hasInstance = true, wasCaptured = false;
};

class Device final : public World::TargetState {
public:
  /// Returns the device of `world`. The first call takes the current GPU.
  static Device &of(World &world);

  explicit Device(World &world);
  ~Device() override;

  int getOrdinal() const { return ordinal; }

  /// Loads the kernels and constants of `program`. Fails if this chip cannot
  /// run it.
  DeviceProgram &load(const Program &program);

  /// Takes an instance's graphs, to destroy them later. A garbage collector may
  /// destroy an instance while the caller is capturing a stream, and destroying
  /// a graph at that point would invalidate the capture.
  void retire(std::vector<std::unique_ptr<CommandGraph>> graphs);

  Libraries &getLibraries() { return libraries; }
  NcclCommunicators &getCommunicators();
  PeerGroups &getPeerGroups() { return peerGroups; }
  RegisteredMemory &getRegisteredMemory();
  void checkNotAborted();

  GpuReplicas &getReplicas() { return replicas; }
  /// See dtensorWorldConfirmReplicas.
  void confirmReplicas();

  /// Returns the message of a check that has failed in a kernel, or an empty
  /// string, and resets all programs' checks. It does not wait for the device.
  std::string takeFailedCheck();
  bool hasFailedCheck() const;

  /// A stream that has joined a capture cannot run work until the capture ends.
  /// So there are separate streams for the collectives of ordinary runs, for
  /// those that the caller captures, and for the runtime's own recordings.
  struct Streams {
    cuda::Stream collective, callersCapture, recording, recordingCollective;
  };
  const Streams &getStreams() const { return streams; }
  /// Returns a spare event, for `cuda::order`.
  const cuda::Event &getEvent() const { return event; }

private:
  void checkChip(const Manifest &manifest) const;
  void freeUnusedPrograms();

  World &world;
  int ordinal;
  Libraries libraries;
  GpuReplicas replicas{world, libraries};
  Streams streams;
  cuda::Event event;
  std::list<DeviceProgram> programs;
  /// Declared before the communicators, whose watchdog uses it.
  PeerGroups peerGroups{world, libraries};
  std::optional<NcclCommunicators> communicators;
  std::optional<RegisteredMemory> registeredMemory;
  /// Declared last, so that it is destroyed first: NCCL cannot destroy a
  /// communicator while a graph holds one of its calls.
  std::vector<std::unique_ptr<CommandGraph>> retiredGraphs;
};

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_CUDA_DEVICE_H

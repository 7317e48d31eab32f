//===- GpuProgram.h - Blank programs on the CUDA double ---------*- C++ -*-===//
//
// The fixture of the tests that run a GPU program through the C interface. Each
// rank gets a device, a stream and a workspace of its own.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_TEST_UNIT_RUNTIME_HELPERS_GPUPROGRAM_H
#define DTENSOR_TEST_UNIT_RUNTIME_HELPERS_GPUPROGRAM_H

#include "Helpers/BlankProgram.h"
#include "Helpers/OnDouble.h"
#include "dtensor/Runtime/Nccl.h"

/// In a body with `frame` and `imports`, calls an import as a program does.
#define CALL_IMPORT(import, function, ...)                                     \
  if (frame->currentSite = import;                                             \
      reinterpret_cast<decltype(&(function))>(imports[import])(__VA_ARGS__))   \
  return frame->failedSite = import, 1

class GpuProgram : public BlankProgram {
protected:
  /// `ownKeys` is JSON that adds to the manifest that all these tests share.
  /// Unless it has "sites", each import gets one, at the same index.
  explicit GpuProgram(const char *ownKeys) {
    setenv("DTENSOR_CUDA_LIBRARY_PATH", CUDA_DOUBLE, /*overwrite=*/1);
    // A round over peer memory is slow on the double.
    setenv("DTENSOR_CUDA_PEER_ROUNDS", "8", /*overwrite=*/1);
    manifest = json::parse(R"({
      "target": "gpu", "chip": "sm_80", "kernels": [], "mesh": [],
      "arguments": [{}, {}, {}], "results": [{}], "groups": [[1]],
      "workspace_bytes": 8, "constant_bytes": 0, "events": 1})");
    manifest.merge_patch(json::parse(ownKeys));
    if (manifest.contains("sites"))
      return;
    json sites;
    for (const json &name : manifest["imports"])
      sites.push_back(
          {{"what", name}, {"module", ""}, {"source", "model.py:3:1"}});
    manifest["sites"] = sites;
  }

  void prepareRank(int rank) override {
    cudaSetDevice(rank);
    launch.stream = stream = makeStream();
    cudaMalloc(&launch.workspace, launch.workspaceBytes);
  }

  /// Enqueues a run of `body`, which gets `buffers` from index 1 on. Returns
  /// the error, or an empty string.
  std::string enqueueBody(Body *body, std::vector<void *> buffers) {
    buffers.insert(buffers.begin(), reinterpret_cast<void *>(body));
    return dtensorInstanceEnqueue(instance, buffers.data(), std::ssize(buffers),
                                  &launch)
               ? dtensorLastError()
               : "";
  }

  /// Gives `world`, which has two ranks, an external communicator. Returns the
  /// status.
  int lendCommunicatorOfTwo(int rank) {
    ncclUniqueId ours, all[2];
    ncclGetUniqueId(&ours);
    dtensorWorldAllGather(world, &ours, all, sizeof(ours));
    DTensorLoan external = {};
    ncclCommInitRank(&external.communicator, 2, all[0], rank);
    return dtensorWorldLendCommunicator(world, &external);
  }

  /// Sets a fallback handler that adds 1 to `*calls`, and fails unless the sum
  /// is positive. So it fails twice if `*calls` starts at -2. It expects the
  /// op 7, on an operand of 5 elements.
  void countFallbacksIn(int *calls) {
    dtensorInstanceSetFallbackHandler(
        instance,
        [](void *data, int64_t id, const DTensorBuffer *buffers, int64_t) {
          EXPECT_EQ(id, 7);
          EXPECT_EQ(buffers[0].shape[0], 5);
          return int32_t{++*static_cast<int *>(data) <= 0};
        },
        calls);
  }

  DTensorLaunch launch = {nullptr, nullptr, /*workspaceBytes=*/33 << 20, 0, 0};
  cudaStream_t stream = nullptr;
};

#endif // DTENSOR_TEST_UNIT_RUNTIME_HELPERS_GPUPROGRAM_H

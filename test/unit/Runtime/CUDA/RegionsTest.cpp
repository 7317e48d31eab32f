//===- RegionsTest.cpp - Provided and registered memory, on the double ----===//

#include "Helpers/GpuProgram.h"
#include "dtensor/Runtime/Nccl.h"

#include <csignal>

using testing::HasSubstr;

namespace {

enum Import { AllReduce, Fallback, Record, Wait };
constexpr int64_t mebibyte = 1 << 20;

/// Settings with which a test varies the body below.
bool callsHandler = false;
size_t offset = 0;
/// The frame's regions in the last run.
std::array<void *, 2> seen;

/// Sums the argument over the mesh's second axis, in place in region 0. The
/// handler is called while the argument lies there.
int32_t sumInRegion(DTensorFrame *frame, void *const *imports) {
  auto *compute = static_cast<cudaStream_t>(frame->computeStream);
  auto *collective = static_cast<cudaStream_t>(frame->collectiveStream);
  auto *event = static_cast<cudaEvent_t>(frame->events[0]);
  auto *communicator = static_cast<ncclComm_t>(frame->communicators[0]);
  float *slot = static_cast<float *>(frame->regions[0]) + offset;
  seen = {frame->regions[0], frame->regions[1]};
  // A maximum of equal values copies, and unlike a copy it can be replayed.
  CALL_IMPORT(Record, cudaEventRecord, event, compute);
  CALL_IMPORT(Wait, cudaStreamWaitEvent, collective, event, 0);
  CALL_IMPORT(AllReduce, ncclAllReduce, frame->buffers[1], slot, 1, ncclFloat32,
              ncclMax, communicator, collective);
  int64_t shape[] = {1};
  DTensorBuffer operand{slot, DTENSOR_F32, 1, shape};
  if (std::exchange(callsHandler, false))
    CALL_IMPORT(Fallback, dtensorFallback, frame->runtime, 0, &operand, 1);
  CALL_IMPORT(AllReduce, ncclAllReduce, slot, slot, 1, ncclFloat32, ncclSum,
              communicator, collective);
  CALL_IMPORT(AllReduce, ncclAllReduce, slot, frame->buffers[3], 1, ncclFloat32,
              ncclMax, communicator, collective);
  CALL_IMPORT(Record, cudaEventRecord, event, collective);
  CALL_IMPORT(Wait, cudaStreamWaitEvent, compute, event, 0);
  return 0;
}

class Regions : public GpuProgram {
protected:
  Regions()
      : GpuProgram(R"({
      "format": 2, "workspace_bytes": 256,
      "regions": [{"bytes": 1048576, "registered": "AB"},
                  {"bytes": 512, "stage": 1}],
      "imports": ["ncclAllReduce", "dtensorFallback", "cudaEventRecord",
                  "cudaStreamWaitEvent"]})") {}

  void prepareRank(int rank) override {
    GpuProgram::prepareRank(rank);
    path += std::to_string(rank);
    argument = allocate<float>(1, 3);
    result = allocate<float>();
  }

  std::string enqueue() {
    return enqueueBody(sumInRegion, {argument, nullptr, result});
  }

  /// Runs on groups of two ranks and checks the result. Says whether NCCL had a
  /// symmetric kernel for the sum.
  bool runIsSymmetric() {
    return countCalls("symmetricInPlace", [&] {
      EXPECT_EQ(enqueue(), "");
      EXPECT_EQ(dtensorInstanceSynchronize(instance, stream), 0)
          << dtensorLastError();
      EXPECT_EQ(std::exchange(*result, 0), 6);
    });
  }

  /// Replaces the instance with one whose first region has `changes`. Returns
  /// the old one. Its program stays loaded.
  DTensorInstance *startAnother(const json &changes) {
    json other = json::parse(dtensorProgramManifest(program));
    other["regions"][0].merge_patch(changes);
    write(other.dump());
    EXPECT_EQ(dtensorProgramLoad(path.c_str(), &program), 0);
    std::filesystem::remove(path);
    DTensorInstance *old = instance;
    EXPECT_EQ(dtensorInstanceCreate(program, world, &instance), 0);
    return old;
  }

  /// How much smaller the next workspace may be than one that always suffices.
  int64_t getSparedBytes() {
    return dtensorInstanceWorkspaceBytes(instance) -
           dtensorInstanceNextWorkspaceBytes(instance, stream);
  }

  float *argument = nullptr, *result = nullptr;
};

TEST_F(Regions, ThatAreProvidedServeOneRun) {
  onMesh(1, 2, [&](int) {
    auto provide = [&](int64_t index, char *memory, int64_t bytes) {
      return dtensorInstanceProvideRegion(instance, index, memory, bytes)
                 ? std::string(dtensorLastError())
                 : "";
    };
    char *memory = allocate<char>(1024);
    EXPECT_EQ(dtensorInstanceRegionBytes(instance, 1), 512);
    EXPECT_EQ(dtensorInstanceRegionBytes(instance, 2), -1);
    EXPECT_THAT(provide(-1, memory, 512), HasSubstr("has no region -1"));
    EXPECT_THAT(provide(0, memory, mebibyte), HasSubstr("has no stage"));
    EXPECT_THAT(provide(1, memory, 511), HasSubstr("needs 512 bytes"));
    EXPECT_THAT(provide(1, nullptr, 512), HasSubstr("but gets 0"));
    EXPECT_THAT(provide(1, memory + 16, 512), HasSubstr("is not aligned"));

    int64_t whole = dtensorInstanceWorkspaceBytes(instance);
    EXPECT_EQ(provide(1, memory, 512), "");
    EXPECT_EQ(dtensorInstanceWorkspaceBytes(instance), whole - 512);
    runIsSymmetric();
    EXPECT_EQ(seen[1], memory);
    EXPECT_EQ(dtensorInstanceWorkspaceBytes(instance), whole);
    runIsSymmetric();
    EXPECT_NE(seen[1], memory);
  });
}

TEST_F(Regions, AreRegisteredOnceAndThenNeedNoWorkspace) {
  onMesh(2, 2, [&](int) {
    EXPECT_EQ(getSparedBytes(), 0);
    EXPECT_TRUE(runIsSymmetric());
    EXPECT_EQ(getSparedBytes(), mebibyte);
    launch.workspaceBytes = dtensorInstanceNextWorkspaceBytes(instance, stream);
    EXPECT_TRUE(runIsSymmetric());
    close();
    for (const char *name : {"ncclMemAlloc", "ncclCommWindowRegister",
                             "ncclCommWindowDeregister", "ncclMemFree"})
      EXPECT_EQ(cudaDoubleCountCalls(name), 1) << name;
  });
}

TEST_F(Regions, GrowBehindRunsInFlightAndOutdateGraphs) {
  onMesh(1, 2, [&](int) {
    launch.allowsReplay = 1;
    for (int i = 0; i < 4; ++i)
      EXPECT_TRUE(runIsSymmetric());
    EXPECT_GT(dtensorInstanceNumReplays(instance), 0);
    DTensorInstance *other = startAnother({{"bytes", 3 * mebibyte}});
    std::swap(instance, other);
    EXPECT_EQ(enqueue(), "");
    std::swap(instance, other);
    EXPECT_TRUE(runIsSymmetric());
    EXPECT_EQ(cudaDoubleCountCalls("ncclMemFree"), 1);

    std::swap(instance, other);
    int64_t replays = dtensorInstanceNumReplays(instance);
    for (int i = 0; i < 12; ++i)
      EXPECT_TRUE(runIsSymmetric());
    EXPECT_GT(dtensorInstanceNumReplays(instance), replays);
    EXPECT_EQ(cudaDoubleCountCalls("ncclCommWindowRegister"), 2);
    dtensorInstanceDestroy(other);
  });
}

TEST_F(Regions, KeepTheirBlockIfOneRankCannotGrowIt) {
  onMesh(1, 2, [&](int rank) {
    if (rank == 1)
      setenv("CUDA_DOUBLE_NCCL_BYTES", "3000000", /*overwrite=*/1);
    EXPECT_TRUE(runIsSymmetric());
    DTensorInstance *smaller = startAnother({{"bytes", 3 * mebibyte}});
    EXPECT_FALSE(runIsSymmetric());
    EXPECT_FALSE(runIsSymmetric());
    EXPECT_EQ(cudaDoubleCountCalls("ncclMemAlloc"), 2);
    dtensorInstanceDestroy(std::exchange(instance, smaller));
    EXPECT_TRUE(runIsSymmetric());
  });
}

TEST_F(Regions, LieInTheWorkspaceIfRegistrationFails) {
  onMesh(1, 2, [&](int) {
    setenv("CUDA_DOUBLE_WINDOWS", "0", /*overwrite=*/1);
    EXPECT_FALSE(runIsSymmetric());
    EXPECT_FALSE(runIsSymmetric());
    EXPECT_EQ(getSparedBytes(), 0);
    EXPECT_EQ(cudaDoubleCountCalls("ncclMemFree"), 1);
  });
}

TEST_F(Regions, LieInTheWorkspaceIfTheRanksOffsetsDiffer) {
  onMesh(1, 2, [&](int rank) {
    EXPECT_TRUE(runIsSymmetric());
    offset = 64 * static_cast<size_t>(rank);
    for (const json &digest : {json("CD"), json()}) {
      dtensorInstanceDestroy(
          startAnother({{"registered", rank == 1 ? digest : json("AB")}}));
      EXPECT_FALSE(runIsSymmetric());
    }
  });
}

// The mutation of the test above: the manifests hide the difference.
TEST_F(Regions, FailOnTheDoubleAtUnequalOffsets) {
  onMesh(1, 2, [&](int rank) {
    offset = 64 * static_cast<size_t>(rank);
    enqueue();
    EXPECT_NE(dtensorInstanceSynchronize(instance, stream), 0);
    EXPECT_THAT(dtensorLastError(), HasSubstr("different offsets of windows"));
  });
}

TEST_F(Regions, StayOutOfTheCallersGraph) {
  onMesh(1, 2, [&](int) {
    EXPECT_TRUE(runIsSymmetric());
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
    EXPECT_EQ(getSparedBytes(), 0);
    EXPECT_EQ(enqueue(), "");
    ASSERT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
    cudaGraphInstantiateWithFlags(&executable, graph, 0);

    dtensorInstanceDestroy(startAnother({{"bytes", 3 * mebibyte}}));
    EXPECT_TRUE(runIsSymmetric());
    cudaGraphLaunch(executable, stream);
    EXPECT_EQ(dtensorInstanceSynchronize(instance, stream), 0);
    EXPECT_EQ(*result, 6);
    cudaGraphExecDestroy(executable);
    cudaGraphDestroy(graph);
  });
}

TEST_F(Regions, AreNotSharedWithARunThatAHandlerMakes) {
  onMesh(1, 2, [&](int) {
    float *inner = allocate<float>();
    std::function<void()> nest = [&] {
      void *outer = std::exchange(launch.workspace,
                                  allocate<char>(launch.workspaceBytes));
      EXPECT_EQ(
          enqueueBody(sumInRegion, {allocate<float>(1, 50), nullptr, inner}),
          "");
      launch.workspace = outer;
    };
    dtensorInstanceSetFallbackHandler(
        instance,
        [](void *data, int64_t, const DTensorBuffer *, int64_t) {
          (*static_cast<std::function<void()> *>(data))();
          return 0;
        },
        &nest);
    callsHandler = true;
    EXPECT_TRUE(runIsSymmetric());
    EXPECT_EQ(*inner, 100);
  });
}

TEST_F(Regions, AreNotRegisteredWithAnExternalCommunicator) {
  ASSERT_EQ(loadWith({{"mesh", {{{"size", 1}}, {{"size", 2}}}}}), "");
  onRanks(2, [&](const char *id, int rank) {
    prepareRank(rank);
    ASSERT_EQ(dtensorWorldCreate(id, 2, rank, timeout, &world), 0);
    ASSERT_EQ(lendCommunicatorOfTwo(rank), 0);
    ASSERT_EQ(dtensorInstanceCreate(program, world, &instance), 0);
    EXPECT_FALSE(runIsSymmetric());
    EXPECT_EQ(cudaDoubleCountCalls("ncclMemAlloc"), 0);
    close();
  });
}

TEST_F(Regions, AreFreedButNotDeregisteredAfterAnAbort) {
  onMesh(
      1, 2,
      [&](int rank) {
        EXPECT_TRUE(runIsSymmetric());
        dtensorInstanceSetFallbackHandler(
            instance,
            [](void *, int64_t, const DTensorBuffer *, int64_t) {
              return raise(SIGKILL);
            },
            nullptr);
        callsHandler = rank == 1;
        enqueue();
        EXPECT_NE(dtensorInstanceSynchronize(instance, stream), 0);
        close();
        EXPECT_EQ(cudaDoubleCountCalls("ncclCommWindowDeregister"), 0);
        EXPECT_EQ(cudaDoubleCountCalls("ncclMemFree"), 1);
      },
      /*killed=*/1);
}

} // namespace

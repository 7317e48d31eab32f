//===- ReplayTest.cpp - Runs as CUDA graphs, on the double ----------------===//

#include "Helpers/GpuProgram.h"
#include "dtensor/Runtime/GpuABI.h"

#include <thread>

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Le;

namespace {

enum Import { Matmul, Fallback, AllReduce, Record, Wait, Launch };
constexpr int numLayers = 4, copiesPerLayer = 4;

/// Settings with which a test varies the body below.
bool callsHandler = false, sumsIntoResult = false;

/// The launches of BlankProgram.c's kernel in each layer. They stand for those
/// that hold the length of a growing cache.
struct Additions {
  int perLayer = 0;
  int64_t *totals = nullptr;
  int64_t blocks = 1, amount = 1;
} additions;

/// Each layer copies a number a few times and sums it over the ranks. Only the
/// first and the last call touch the caller's buffers.
int32_t runLayers(DTensorFrame *frame, void *const *imports) {
  auto *compute = static_cast<cudaStream_t>(frame->computeStream);
  auto *collective = static_cast<cudaStream_t>(frame->collectiveStream);
  auto *event = static_cast<cudaEvent_t>(frame->events[0]);
  auto *slots = static_cast<float *>(frame->workspace);
  void *from = frame->buffers[1], *one = frame->buffers[2];
  auto copyTo = [&](void *to) {
    return DTensorMatmul{{DTENSOR_F32,
                          0,
                          1,
                          1,
                          1,
                          1,
                          {std::exchange(from, to), 0, 1, 1},
                          {one, 0, 1, 1},
                          {to, 0, 1, 1}},
                         DTENSOR_F32,
                         nullptr,
                         0,
                         0};
  };
  for (int layer = 0; layer < numLayers; ++layer) {
    for (int i = 0; i < copiesPerLayer; ++i) {
      DTensorMatmul copy = copyTo(&slots[i % 2]);
      CALL_IMPORT(Matmul, dtensorMatmul, frame->runtime, &copy);
    }
    uint64_t arguments[] = {reinterpret_cast<uintptr_t>(additions.totals),
                            static_cast<uint64_t>(additions.amount)};
    for (int i = 0; i < additions.perLayer; ++i)
      CALL_IMPORT(Launch, dtensorLaunchKernel, frame->runtime, 0,
                  additions.blocks, 1, arguments, 2);
    bool isLast = sumsIntoResult && layer == numLayers - 1;
    void *sum = isLast ? frame->buffers[3] : from;
    CALL_IMPORT(Record, cudaEventRecord, event, compute);
    CALL_IMPORT(Wait, cudaStreamWaitEvent, collective, event, 0);
    CALL_IMPORT(AllReduce, ncclAllReduce, from, sum, 1, ncclFloat32, ncclSum,
                static_cast<ncclComm_t>(frame->communicators[0]), collective);
    CALL_IMPORT(Record, cudaEventRecord, event, collective);
    int64_t shape[] = {5};
    DTensorBuffer operand{one, DTENSOR_F32, 1, shape};
    if (callsHandler && layer == 1)
      CALL_IMPORT(Fallback, dtensorFallback, frame->runtime, 7, &operand, 1);
    CALL_IMPORT(Wait, cudaStreamWaitEvent, compute, event, 0);
    if (isLast)
      return 0;
  }
  DTensorMatmul copy = copyTo(frame->buffers[3]);
  CALL_IMPORT(Matmul, dtensorMatmul, frame->runtime, &copy);
  return 0;
}

class Replays : public GpuProgram {
protected:
  Replays()
      : GpuProgram(R"({
      "format": 2, "kernels": ["add"],
      "imports": ["dtensorMatmul", "dtensorFallback", "ncclAllReduce",
                  "cudaEventRecord", "cudaStreamWaitEvent",
                  "dtensorLaunchKernel"]})") {
    launch.allowsReplay = 1;
  }

  void prepareRank(int rank) override {
    GpuProgram::prepareRank(rank);
    argument = allocate<float>();
    one = allocate<float>(1, 1);
    result = allocate<float>();
  }

  /// Runs on two ranks and checks the result. Gives the error, if there is one.
  std::string run() {
    *argument = static_cast<float>(++step);
    if (!enqueueBody(runLayers, {argument, one, result}).empty() ||
        dtensorInstanceSynchronize(instance, stream))
      return dtensorLastError();
    EXPECT_EQ(*result, step << numLayers);
    return "";
  }

  /// The matmuls, all-reduces and graphs that the host launches in one run.
  using Counts = std::array<int64_t, 3>;
  static auto areAtMost(const Counts &bounds) {
    return testing::Pointwise(Le(), bounds);
  }
  Counts countOneRun() {
    auto count = [] {
      return Counts{cudaDoubleCountCalls("cublasLtMatmul"),
                    cudaDoubleCountCalls("ncclAllReduce"),
                    cudaDoubleCountCalls("cudaGraphLaunch")};
    };
    Counts before = count();
    EXPECT_EQ(run(), "");
    Counts made = count();
    std::ranges::transform(made, before, made.begin(), std::minus());
    return made;
  }

  /// Calls `prepare` before each of some runs, and counts the last.
  Counts countSteadyRun(const std::function<void()> &prepare, int runs = 4) {
    Counts last = {};
    for (int i = 0; i < runs; ++i) {
      prepare();
      last = countOneRun();
    }
    return last;
  }

  /// Starts a series, which asks to be recorded and is then never used again.
  void runTwiceElsewhere() {
    one = allocate<float>(1, 1);
    launch.workspace = static_cast<char *>(launch.workspace) + 256;
    launch.workspaceBytes -= 256;
    EXPECT_EQ(run() + run(), "");
  }

  void takeNewBuffers() {
    argument = allocate<float>();
    result = allocate<float>();
  }

  float *argument = nullptr, *one = nullptr, *result = nullptr;
  int step = 0;
};

TEST_F(Replays, AreOneGraphThatKeepsItsPriorities) {
  onMesh(1, 2, [&](int) {
    EXPECT_THAT(countSteadyRun([] {}), areAtMost({0, 0, 1}));
    EXPECT_GE(dtensorInstanceNumReplays(instance), 3);
    EXPECT_EQ(cudaDoubleCountCalls("graphsWithPriorities"), 1);
  });
}

TEST_F(Replays, GoOnAtNewAddresses) {
  onMesh(1, 2, [&](int) {
    EXPECT_THAT(countSteadyRun([&] { takeNewBuffers(); }, 30),
                areAtMost({2, 0, 1}));
    EXPECT_LE(cudaDoubleCountCalls("cudaStreamEndCapture"), 1);
    EXPECT_LE(cudaDoubleCountCalls("cublasLtMatmulAlgoGetHeuristic"), 4);
  });
}

TEST_F(Replays, FollowAChangeAndThenTakeItIn) {
  onMesh(1, 2, [&](int) {
    sumsIntoResult = true;
    countSteadyRun([] {});
    takeNewBuffers();
    countOneRun();
    EXPECT_THAT(countOneRun(), areAtMost({1, 1, 1}));
    EXPECT_THAT(countSteadyRun([] {}, 16), areAtMost({0, 0, 1}));
  });
}

TEST_F(Replays, LeaveOutOnAllRanksACollectiveThatChangesOnOne) {
  onMesh(1, 2, [&](int rank) {
    sumsIntoResult = true;
    auto prepare = [&] { result = rank == 1 ? allocate<float>() : result; };
    EXPECT_THAT(countSteadyRun(prepare, 20), ElementsAre(0, 1, Le(1)));
  });
}

TEST_F(Replays, KeepASeriesForEachWorkspace) {
  onMesh(1, 2, [&](int) {
    void *other = nullptr;
    cudaMalloc(&other, launch.workspaceBytes);
    EXPECT_THAT(countSteadyRun([&] { std::swap(launch.workspace, other); }, 6),
                areAtMost({0, 0, 1}));
    EXPECT_LE(cudaDoubleCountCalls("cudaStreamEndCapture"), 2);
  });
}

TEST_F(Replays, StopRecordingWhatIsNotReplayed) {
  onMesh(1, 2, [&](int) {
    for (int i = 0; i < 60; ++i)
      runTwiceElsewhere();
    EXPECT_LT(cudaDoubleCountCalls("cudaStreamEndCapture"), 20);
  });
}

TEST_F(Replays, RecordNoCollectiveIfNcclCannotMixThem) {
  onMesh(1, 2, [&](int) {
    setenv("NCCL_GRAPH_MIXING_SUPPORT", "0", /*overwrite=*/1);
    EXPECT_THAT(countSteadyRun([] {}),
                ElementsAre(Le(1), numLayers, Le(numLayers)));
  });
}

TEST_F(Replays, CallHandlersBetweenGraphsAndOutliveTheirFailures) {
  onMesh(1, 2, [&](int) {
    callsHandler = true;
    int calls = -2;
    countFallbacksIn(&calls);
    EXPECT_THAT(run(), HasSubstr("model.py:3:1: dtensorFallback failed"));
    EXPECT_THAT(run(), HasSubstr("handler returned 1"));
    EXPECT_THAT(countSteadyRun([] {}, 3), areAtMost({0, 1, 2}));
    EXPECT_EQ(calls, 3);
  });
}

TEST_F(Replays, RecordNothingWhileAnyRankWaitsForItsDevice) {
  onMesh(1, 2, [&](int rank) {
    if (rank == 1)
      std::thread(dtensorPauseRecording).join();
    EXPECT_EQ(countSteadyRun([] {})[2], 0);
    EXPECT_EQ(cudaDoubleCountCalls("cudaStreamBeginCapture"), 0);
    if (rank == 1)
      dtensorResumeRecording();
    EXPECT_THAT(countSteadyRun([] {}), areAtMost({0, 0, 1}));
  });
}

TEST_F(Replays, AreRecordedTogetherAfterRunsThatOneRankDidNotDefer) {
  onMesh(1, 2, [&](int rank) {
    alarm(120);
    launch.allowsReplay = rank;
    countSteadyRun([] {}, 5);
    launch.allowsReplay = 1;
    // Each pair of runs asks for a recording, so the credit stays used up.
    for (int i = 0; i < 135; ++i)
      runTwiceElsewhere();
    // The credit at the start, that for 16 replays, and that for 256 runs.
    EXPECT_EQ(cudaDoubleCountCalls("cudaStreamEndCapture"), 16 + 1 + 1);
  });
}

TEST_F(Replays, MayBeDroppedDuringTheCallersCapture) {
  onMesh(1, 2, [&](int) {
    ASSERT_EQ(countSteadyRun([] {})[2], 1);
    cudaGraph_t graph = nullptr;
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
    dtensorInstanceDestroy(std::exchange(instance, nullptr));
    EXPECT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
  });
}

TEST_F(Replays, MayOutliveTheirWorldsHandleAfterAnAbort) {
  onMesh(1, 2, [&](int) {
    ASSERT_EQ(countSteadyRun([] {})[2], 1);
    // The other rank may still be in its last call.
    EXPECT_EQ(dtensorWorldAllGather(world, nullptr, nullptr, 0), 0);
    dtensorWorldAbort(world, "enough");
    alarm(120);
    while (cudaDoubleCountCalls("ncclCommAbort") == 0)
      usleep(10'000);
    dtensorWorldDestroy(std::exchange(world, nullptr));
    EXPECT_THAT(run(), HasSubstr("enough"));
  });
}

/// Runs whose kernel launches change.
class KernelUpdates : public Replays {
protected:
  void prepareRank(int rank) override {
    Replays::prepareRank(rank);
    additions.perLayer = 1;
    additions.totals = allocate<int64_t>(expected.size());
  }

  /// Enqueues a run whose kernels add `amount` in `blocks` blocks.
  void enqueue(int64_t amount, int64_t blocks = 1) {
    additions.amount = amount;
    additions.blocks = blocks;
    for (int64_t &total : std::span(expected).first(blocks))
      total += amount * numLayers * additions.perLayer;
    EXPECT_EQ(enqueueBody(runLayers, {argument, one, result}), "");
  }

  void checkTotals() {
    ASSERT_EQ(dtensorInstanceSynchronize(instance, stream), 0)
        << dtensorLastError();
    EXPECT_THAT(expected,
                testing::ElementsAreArray(additions.totals, expected.size()));
  }

  /// Expects `runs` to launch no kernel, neither directly nor into a capture.
  static void expectOnlyReplays(const std::function<void()> &runs) {
    EXPECT_EQ(countCalls("cudaLaunchKernel", runs), 0);
  }

  std::array<int64_t, 3> expected = {};
};

// The double runs nothing until the host waits, so the runs of each test are
// still in flight when their graph is next updated.
TEST_F(KernelUpdates, FollowArgumentsAndGridsInOneGraph) {
  onMesh(1, 2, [&](int rank) {
    enqueue(1);
    enqueue(2);
    expectOnlyReplays([&] {
      for (int run = 3; run < 30; ++run)
        enqueue(run + rank, /*blocks=*/1 + run / 10);
    });
    EXPECT_LE(countCalls("cudaGraphLaunch", [&] { enqueue(100); }), 1);
    checkTotals();
  });
}

TEST_F(KernelUpdates, LeaveUnchangedNodesAlone) {
  onMesh(1, 2, [&](int) {
    for (int amount : {1, 1, 2})
      enqueue(amount);
    EXPECT_EQ(
        countCalls("cudaGraphExecKernelNodeSetParams", [&] { enqueue(2); }), 0);
    checkTotals();
  });
}

TEST_F(KernelUpdates, SwitchEmptyLaunchesOffAndOn) {
  onMesh(1, 2, [&](int) {
    enqueue(1, /*blocks=*/0);
    enqueue(2, /*blocks=*/0);
    expectOnlyReplays([&] {
      for (int blocks : {0, 2, 0, 0, 1})
        enqueue(10 + blocks, blocks);
    });
    checkTotals();
  });
}

// Only the first kernel of a layer comes after something other than a kernel.
TEST_F(KernelUpdates, OverlapOnlyWithTheKernelJustBefore) {
  onMesh(1, 2, [&](int) {
    additions.perLayer = 3;
    auto countEarly = [&](int amount) {
      return countCalls("earlyLaunches", [&] { enqueue(amount); });
    };
    EXPECT_EQ(countEarly(1), 2 * numLayers);
    // These go into a graph, which is then updated.
    EXPECT_EQ(countEarly(2), 2 * numLayers);
    expectOnlyReplays([&] { enqueue(3); });
    launch.allowsReplay = 0;
    EXPECT_EQ(countEarly(4), 2 * numLayers);
    checkTotals();
  });
}

TEST_F(KernelUpdates, DoNotOverlapIfTheUserForbidsIt) {
  setenv("DTENSOR_CUDA_OVERLAP", "0", /*overwrite=*/1);
  onMesh(1, 2, [&](int) {
    additions.perLayer = 3;
    EXPECT_EQ(countCalls("earlyLaunches", [&] { enqueue(1); }), 0);
    checkTotals();
  });
  unsetenv("DTENSOR_CUDA_OVERLAP");
}

// The double refuses to disable a node that starts early.
TEST_F(KernelUpdates, StopOverlappingOnceALaunchHasBeenEmpty) {
  onMesh(1, 2, [&](int) {
    additions.perLayer = 3;
    for (int blocks : {1, 1, 1, 0, 1})
      enqueue(1, blocks);
    expectOnlyReplays([&] {
      for (int blocks : {0, 2, 0, 1})
        enqueue(1, blocks);
    });
    checkTotals();
  });
}

TEST_F(KernelUpdates, RecordAgainForALaunchThatHadNoNode) {
  onMesh(1, 2, [&](int rank) {
    for (int run = 0; run < 3; ++run)
      enqueue(1, /*blocks=*/0);
    enqueue(1, /*blocks=*/rank);
    expectOnlyReplays([&] { enqueue(1 + rank, /*blocks=*/rank); });
    checkTotals();
  });
}

TEST_F(KernelUpdates, KeepAChangeFromARunThatWasNotReplayed) {
  onMesh(1, 2, [&](int rank) {
    enqueue(1);
    enqueue(1);
    launch.allowsReplay = rank;
    enqueue(5);
    launch.allowsReplay = 1;
    expectOnlyReplays([&] { enqueue(5); });
    checkTotals();
  });
}

TEST_F(KernelUpdates, StartAShortGraphBeforeMakingTheRest) {
  onMesh(1, 2, [&](int) {
    additions.perLayer = 6;
    enqueue(1);
    enqueue(2);
    EXPECT_EQ(countCalls("cudaGraphLaunch", [&] { enqueue(3); }), 2);
    checkTotals();
  });
}

} // namespace

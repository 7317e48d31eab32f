//===- PeersTest.cpp - Setting up and watching peer memory ----------------===//

#include "Helpers/GpuProgram.h"
#include "Helpers/Hosts.h"
#include "dtensor/Runtime/GpuABI.h"
#include "dtensor/Runtime/Nccl.h"
#include "dtensor/Runtime/Observer.h"
#include "dtensor/Runtime/PeerABI.h"
#include "dtensor/Runtime/Transports.h"

#include <csignal>
#include <thread>

using testing::AllOf;
using testing::HasSubstr;
using testing::StartsWith;
using testing::internal::CaptureStderr;
using testing::internal::GetCapturedStderr;

namespace {

enum Import { Launch, AllReduce, Record, Wait };
constexpr int sumsPerRun = 3;

/// Stands for a size that is too large for peer memory.
bool isLarge = false;
/// What the latest run found in DTensorFrame::peers.
thread_local const DTensorPeers *seenPeers = nullptr;

/// Sums the argument over two ranks, `sumsPerRun` times and in place. Like a
/// compiled program, it uses peer memory if it has some and the size fits.
int32_t sumInPlace(DTensorFrame *frame, void *const *imports) {
  auto *compute = static_cast<cudaStream_t>(frame->computeStream);
  auto *collective = static_cast<cudaStream_t>(frame->collectiveStream);
  auto *event = static_cast<cudaEvent_t>(frame->events[0]);
  void *value = frame->buffers[1];
  seenPeers = static_cast<DTensorPeers *>(frame->peers[0]);
  for (int i = 0; i < sumsPerRun; ++i) {
    if (seenPeers && !isLarge) {
      uint64_t arguments[] = {reinterpret_cast<uintptr_t>(seenPeers),
                              reinterpret_cast<uintptr_t>(value),
                              static_cast<uint64_t>(frame->firstSite)};
      CALL_IMPORT(Launch, dtensorLaunchKernel, frame->runtime, 0, 1, 1,
                  arguments, 3);
      continue;
    }
    CALL_IMPORT(Record, cudaEventRecord, event, compute);
    CALL_IMPORT(Wait, cudaStreamWaitEvent, collective, event, 0);
    CALL_IMPORT(AllReduce, ncclAllReduce, value, value, 1, ncclInt32, ncclSum,
                static_cast<ncclComm_t>(frame->communicators[0]), collective);
    CALL_IMPORT(Record, cudaEventRecord, event, collective);
    CALL_IMPORT(Wait, cudaStreamWaitEvent, compute, event, 0);
  }
  return 0;
}

std::string describeTransport(const DTensorInstance *instance) {
  DTensorTransport transport;
  if (dtensorInstanceGetTransport(instance, 0, &transport))
    return dtensorLastError();
  return std::string(transport.name) + (*transport.reason ? ": " : "") +
         transport.reason;
}

class PeerMemory : public GpuProgram {
protected:
  PeerMemory()
      : GpuProgram(R"({
      "format": 2, "arguments": [{}], "results": [{}], "kernels": ["exchange"],
      "mesh": [{"size": 1}, {"size": 2}], "peer_groups": [0],
      "imports": ["dtensorLaunchKernel", "ncclAllReduce", "cudaEventRecord",
                  "cudaStreamWaitEvent"],
      "collectives": [{"kind": "all_reduce", "module": "mlp", "axes": [1],
                       "source": "model.py:7:1", "bytes": 4, "peer_limit": 64}]
    })") {}

  void prepareRank(int rank) override {
    alarm(60); // A hang fails the test.
    ownRank = rank;
    for (const Setting &setting : settings)
      if (setting.rank == rank || setting.rank == everyRank)
        setenv(setting.name, setting.value, /*overwrite=*/1);
    GpuProgram::prepareRank(rank);
    value = allocate(1, rank + 1);
    if (capturesLog)
      CaptureStderr();
  }

  std::string enqueue() { return enqueueBody(sumInPlace, {value}); }

  /// Runs once from this rank's number, and expects the sums of its row.
  void expectSums() {
    *value = ownRank + 1;
    ASSERT_EQ(enqueue(), "");
    ASSERT_EQ(dtensorInstanceSynchronize(instance, stream), 0)
        << dtensorLastError();
    EXPECT_EQ(*value, (ownRank < 2 ? 3 : 7) << (sumsPerRun - 1));
  }

  /// Expects right sums and the same transport on every rank, and that rank 0
  /// alone prints `warning`, on one line.
  void expectTransport(const testing::Matcher<std::string> &expected,
                       const std::string &warning = "", int rows = 1) {
    capturesLog = true;
    onMesh(rows, 2, [&](int rank) {
      std::string log = GetCapturedStderr();
      bool warns = rank == 0 && !warning.empty();
      EXPECT_EQ(std::ranges::count(log, '\n'), warns) << log;
      EXPECT_THAT(log, HasSubstr(warns ? warning : ""));
      EXPECT_THAT(describeTransport(instance), expected);
      expectSums();
      EXPECT_EQ(seenPeers != nullptr, describeTransport(instance) == "peer");
    });
  }

  cudaGraphExec_t capture(const std::function<void()> &body) {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
    body();
    EXPECT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
    cudaGraphInstantiateWithFlags(&executable, graph, 0);
    cudaGraphDestroy(graph);
    return executable;
  }
  cudaGraphExec_t captureRun() {
    return capture([&] { EXPECT_EQ(enqueue(), ""); });
  }

  void awaitAllRanks() {
    EXPECT_EQ(dtensorWorldAllGather(world, nullptr, nullptr, 0), 0);
  }

  static constexpr int everyRank = -1;
  struct Setting {
    int rank;
    const char *name, *value;
  };
  std::vector<Setting> settings;
  bool capturesLog = false;
  int ownRank = 0;
  int *value = nullptr;
};

//===----------------------------------------------------------------------===//
// Setting up
//===----------------------------------------------------------------------===//

TEST_F(PeerMemory, ServesEachGroupAcrossTheWrapAndIsProvedOnce) {
  onMesh(2, 2, [&](int) {
    EXPECT_EQ(describeTransport(instance), "peer");
    expectSums();
    EXPECT_GT(seenPeers->tickets >> 32, UINT32_MAX - 16);
    dtensorInstanceDestroy(instance);
    ASSERT_EQ(dtensorInstanceCreate(program, world, &instance), 0);
    for (int step = 0; step < 3; ++step)
      expectSums();
    EXPECT_LT(seenPeers->tickets >> 32, 16U);
    EXPECT_EQ(cudaDoubleCountCalls("ncclAllReduce"), 1);
    EXPECT_EQ(cudaDoubleCountCalls("cudaIpcOpenMemHandle"), 1);
  });
}

TEST_F(PeerMemory, IsNotTriedForOtherGroups) {
  manifest.erase("peer_groups");
  expectTransport("nccl");
}

TEST_F(PeerMemory, PassesItsWholeProof) {
  settings = {{everyRank, "DTENSOR_CUDA_PEER_ROUNDS", "2048"}};
  expectTransport("peer");
}

TEST_F(PeerMemory, IsProvedAlikeByRanksThatWantDifferentProofs) {
  settings = {{1, "DTENSOR_CUDA_PEER_ROUNDS", "13"}};
  expectTransport("peer");
}

TEST_F(PeerMemory, ServesRanksThatShareAGpuIfAllAskForIt) {
  settings = {{everyRank, "CUDA_DOUBLE_SHARED_GPU", "1"},
              {0, "DTENSOR_CUDA_PEERS", "shared"}};
  expectTransport("nccl: on rank 1, it shares its GPU with another rank");
  settings.back().rank = everyRank;
  expectTransport("peer");
}

TEST_F(PeerMemory, ServesRanksThatAreThreads) {
  ASSERT_EQ(loadWith(json::object()), "");
  onRanks(1, [&](const char *id, int) {
    alarm(60);
    auto runRank = [&](int rank) {
      cudaSetDevice(rank);
      DTensorWorld *ownWorld = nullptr;
      DTensorInstance *own = nullptr;
      ASSERT_EQ(dtensorWorldCreate(id, 2, rank, timeout, &ownWorld), 0);
      ASSERT_EQ(dtensorInstanceCreate(program, ownWorld, &own), 0);
      EXPECT_EQ(describeTransport(own), "peer");
      int *sum = allocate(1, rank + 1);
      void *buffers[] = {reinterpret_cast<void *>(sumInPlace), sum};
      EXPECT_EQ(dtensorInstanceRun(own, buffers, 2), 0) << dtensorLastError();
      EXPECT_EQ(*sum, 12);
      dtensorInstanceDestroy(own);
      dtensorWorldDestroy(ownWorld);
    };
    std::thread other(runRank, 1);
    runRank(0);
    other.join();
    EXPECT_EQ(cudaDoubleCountCalls("cudaIpcOpenMemHandle"), 0);
    EXPECT_EQ(cudaDoubleCountCalls("cudaDeviceEnablePeerAccess"), 2);
  });
}

TEST_F(PeerMemory, IsProvedWithTheCallersCommunicator) {
  ASSERT_EQ(loadWith(json::object()), "");
  onRanks(2, [&](const char *id, int rank) {
    prepareRank(rank);
    ASSERT_EQ(dtensorWorldCreate(id, 2, rank, timeout, &world), 0);
    ASSERT_EQ(lendCommunicatorOfTwo(rank), 0);
    ASSERT_EQ(dtensorInstanceCreate(program, world, &instance), 0);
    EXPECT_EQ(describeTransport(instance), "peer");
    expectSums();
    EXPECT_EQ(cudaDoubleCountCalls("ncclCommInitRank"), 1);
    close();
  });
}

TEST_F(PeerMemory, RefusesBadInput) {
  EXPECT_THAT(loadWith({{"peer_groups", {1}}}),
              HasSubstr("its peer group 1 is not one of its 1 groups"));
  auto expectRefusal = [&](const json &onRankOne, const std::string &error) {
    onRanks(2, [&](const char *id, int rank) {
      prepareRank(rank);
      path += std::to_string(rank);
      ASSERT_EQ(loadWith(rank == 1 ? onRankOne : json::object()), "");
      std::filesystem::remove(path);
      ASSERT_EQ(dtensorWorldCreate(id, 2, rank, timeout, &world), 0);
      EXPECT_NE(dtensorInstanceCreate(program, world, &instance), 0);
      EXPECT_THAT(dtensorLastError(), HasSubstr(error));
      awaitAllRanks();
    });
  };
  json overNccl = {{"peer_groups", nullptr},
                   {"collectives", manifest["collectives"]}};
  overNccl["collectives"][0].erase("peer_limit");
  expectRefusal(overNccl, "over peer memory up to 64 on rank 0, but "
                          "all_reduce of 4 bytes along [1] on rank 1");
  settings = {{1, "DTENSOR_CUDA_PEER_ROUNDS", "many"}};
  expectRefusal(json::object(), "must be from 2 to 65536, not 'many'");
}

//===----------------------------------------------------------------------===//
// Falling back
//===----------------------------------------------------------------------===//

TEST_F(PeerMemory, GivesWayToNcclInAllGroupsIfOneRankTurnsItOff) {
  settings = {{3, "DTENSOR_CUDA_PEERS", "0"}};
  expectTransport("nccl: on rank 3, DTENSOR_CUDA_PEERS is 0", "", /*rows=*/2);
  settings = {{0, "NCCL_P2P_DISABLE", "1"}};
  expectTransport("nccl: on rank 0, NCCL_P2P_DISABLE is 1");
}

TEST_F(PeerMemory, GivesWayToNcclWithoutPeerAccess) {
  settings = {{1, "CUDA_DOUBLE_PEER_ACCESS", "0"}};
  expectTransport(
      "nccl: on rank 1, its GPU has no peer access to that of rank 0");
}

/// CUDA cannot be asked about a hidden GPU, so rank 0 tries its memory.
TEST_F(PeerMemory, GivesWayToNcclIfOneRankCannotMapAnInbox) {
  settings = {{0, "CUDA_DOUBLE_DEVICES", "1"},
              {0, "CUDA_DOUBLE_PEER_ACCESS", "0"}};
  expectTransport(StartsWith("nccl: on rank 0, cudaIpcOpenMemHandle failed"));
}

TEST_F(PeerMemory, GivesWayToNcclAcrossHosts) {
  ASSERT_EQ(loadWith(json::object()), "");
  Hosts hosts("ab");
  onRanks(2, [&](const char *id, int rank) {
    prepareRank(rank);
    DTensorNetwork network = hosts.getCallbacks(rank);
    ASSERT_EQ(dtensorWorldConnect(hosts.getId(id, rank).c_str(), 2, rank,
                                  timeout, &network, &world),
              0);
    ASSERT_EQ(dtensorInstanceCreate(program, world, &instance), 0);
    EXPECT_EQ(describeTransport(instance),
              "nccl: on rank 0, rank 1 is on another host");
    expectSums();
    close();
  });
}

TEST_F(PeerMemory, GivesWayToNcclIfALinkDamagesAWord) {
  settings = {{0, "CUDA_DOUBLE_LINK", "corrupt:50"}};
  expectTransport(StartsWith("nccl: on rank 1, a sum differs from NCCL's"),
                  "peer memory fails its test");
}

TEST_F(PeerMemory, GivesWayToNcclIfALinkLosesWords) {
  settings = {{1, "CUDA_DOUBLE_LINK", "drop"}};
  timeout = 4;
  expectTransport("nccl: on rank 0, after 2 s it was still waiting for words "
                  "from rank 1",
                  "peer memory fails its test");
}

TEST_F(PeerMemory, FailsToStartIfARankDiesDuringTheProof) {
  ASSERT_EQ(loadWith(json::object()), "");
  settings = {{1, "CUDA_DOUBLE_LINK", "drop"}};
  auto start = [&](const char *id, int rank) {
    prepareRank(rank);
    ASSERT_EQ(dtensorWorldCreate(id, 2, rank, /*timeoutSeconds=*/4, &world), 0);
    if (rank == 1)
      std::thread([] {
        while (cudaDoubleCountCalls("cudaLaunchKernel") == 0)
          usleep(1000);
        kill(getpid(), SIGKILL);
      }).detach();
    EXPECT_NE(dtensorInstanceCreate(program, world, &instance), 0);
    EXPECT_THAT(dtensorLastError(), HasSubstr("died or exited"));
    close();
  };
  onRanks(2, start, /*killed=*/1);
}

//===----------------------------------------------------------------------===//
// Graphs and streams
//===----------------------------------------------------------------------===//

TEST_F(PeerMemory, IsReplayedBesideRunsThatAreTooLargeForIt) {
  onMesh(1, 2, [&](int) {
    launch.allowsReplay = 1;
    for (int step = 0; step < 8; ++step) {
      isLarge = step % 2;
      expectSums();
    }
    // Each path is direct in its first run, and is recorded in its second.
    EXPECT_EQ(dtensorInstanceNumReplays(instance), 6);
    EXPECT_EQ(cudaDoubleCountCalls("ncclAllReduce"), 1 + 2 * sumsPerRun);
  });
}

TEST_F(PeerMemory, ShowsAnObserverTheCollectivesThatMakeNoCall) {
  manifest["sites"] = std::vector<json>(3, manifest["sites"][AllReduce]);
  onMesh(1, 2, [&](int) {
    // Each notice is followed by the number of NCCL calls since the proof.
    std::string heard;
    auto observe = [](void *heard, int32_t begins) {
      *static_cast<std::string *>(heard) +=
          (begins ? "(" : ")") +
          std::to_string(cudaDoubleCountCalls("ncclAllReduce") - 1);
    };
    dtensorProgramSetObserver(program, observe, &heard);
    auto callOnlySecond = [](DTensorFrame *frame, void *const *imports) {
      frame->currentSite = 1;
      return static_cast<int32_t>(
          reinterpret_cast<decltype(&ncclAllReduce)>(imports[AllReduce])(
              frame->buffers[1], frame->buffers[1], 1, ncclInt32, ncclSum,
              static_cast<ncclComm_t>(frame->communicators[0]), nullptr));
    };
    EXPECT_EQ(enqueueBody(callOnlySecond, {value}), "");
    EXPECT_EQ(heard, "(0)0(0)1(1)1");
  });
}

/// The double reports any two kernels that use `value` with no order.
TEST_F(PeerMemory, OrdersTheCallersGraphsAndRunsOnAnyStreams) {
  onMesh(1, 2, [&](int) {
    cudaGraphExec_t first = captureRun(), second = captureRun();
    EXPECT_EQ(enqueue(), "");
    cudaGraphLaunch(first, makeStream());
    cudaGraphLaunch(second, makeStream());
    launch.stream = stream = makeStream();
    EXPECT_EQ(enqueue(), "");
    EXPECT_EQ(dtensorInstanceSynchronize(instance, stream), 0)
        << dtensorLastError();
    EXPECT_EQ(*value, 3 << (4 * sumsPerRun - 1));
  });
}

TEST_F(PeerMemory, OrdersTheBranchesOfOneGraph) {
  onMesh(1, 2, [&](int) {
    cudaStream_t branch = makeStream();
    cudaEvent_t event = nullptr;
    cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
    cudaGraphExec_t graph = capture([&] {
      cudaEventRecord(event, stream);
      cudaStreamWaitEvent(branch, event, 0);
      EXPECT_EQ(enqueue(), "");
      launch.stream = branch;
      EXPECT_EQ(enqueue(), "");
      cudaEventRecord(event, branch);
      cudaStreamWaitEvent(stream, event, 0);
    });
    cudaGraphLaunch(graph, stream);
    EXPECT_EQ(cudaStreamSynchronize(stream), cudaSuccess);
    EXPECT_EQ(*value, 3 << (2 * sumsPerRun - 1));
  });
}

//===----------------------------------------------------------------------===//
// Ending
//===----------------------------------------------------------------------===//

/// Whether `data` is still the device's memory.
bool isAllocated(void *data) {
  cudaStream_t stream = makeStream();
  int word = 0;
  cudaMemcpyAsync(&word, data, sizeof(word), cudaMemcpyDeviceToHost, stream);
  return cudaStreamSynchronize(stream) == cudaSuccess;
}

TEST_F(PeerMemory, IsFreedOnlyOnceThePeersHaveUnmappedIt) {
  int ended[2];
  ASSERT_EQ(pipe(ended), 0);
  onMesh(1, 2, [&](int rank) {
    expectSums();
    void *inbox = seenPeers->inboxes[rank];
    char byte = 0;
    if (rank == 1)
      ASSERT_EQ(read(ended[0], &byte, 1), 1);
    close();
    EXPECT_EQ(cudaDoubleCountCalls("cudaIpcCloseMemHandle"), 1);
    EXPECT_EQ(isAllocated(inbox), rank == 0);
    EXPECT_EQ(::write(ended[1], &byte, 1), 1);
  });
}

TEST_F(PeerMemory, OutlivesItsWorldForTheCallersGraph) {
  onMesh(1, 2, [&](int) {
    captureRun();
    const DTensorPeers *peers = seenPeers;
    close();
    EXPECT_EQ(cudaDoubleCountCalls("cudaIpcCloseMemHandle"), 0);
    for (void *data : {peers->inboxes[0], peers->inboxes[1], peers->waiting})
      EXPECT_TRUE(isAllocated(data));
  });
}

/// Rank 0 launches a graph of the caller's, which rank 1 never does. The
/// runtime sees neither, so only the kernel can say that it is waiting.
class LonelyGraph : public PeerMemory {
protected:
  void onRankZero(const std::function<void(cudaGraphExec_t)> &rankZero,
                  int killed = -1) {
    onMesh(
        1, 2,
        [&](int rank) {
          // An earlier program has its sites in the world too.
          DTensorProgram *first = std::exchange(program, nullptr);
          DTensorInstance *firstInstance = instance;
          manifest["collectives"][0]["source"] = "second.py:9:1";
          path += std::to_string(rank);
          write(manifest.dump());
          ASSERT_EQ(dtensorProgramLoad(path.c_str(), &program), 0);
          std::filesystem::remove(path);
          ASSERT_EQ(dtensorInstanceCreate(program, world, &instance), 0);
          cudaGraphExec_t graph = captureRun();
          awaitAllRanks();
          if (rank == 0)
            rankZero(graph);
          while (dtensorWorldCheck(world) == 0)
            usleep(1000);
          dtensorInstanceDestroy(firstInstance);
          dtensorProgramDestroy(first);
        },
        killed);
  }

  /// Returns what the failure handler has heard once the graph has ended.
  std::string hearFailure(cudaGraphExec_t graph) {
    std::string heard;
    dtensorWorldSetFailureHandler(
        world,
        [](void *heard, const char *reason) {
          EXPECT_EQ(*stop, 0);
          *static_cast<std::string *>(heard) = reason;
        },
        &heard);
    stop = seenPeers->stop;
    cudaGraphLaunch(graph, stream);
    EXPECT_EQ(cudaStreamSynchronize(stream), cudaSuccess);
    return heard;
  }

  static inline const volatile int64_t *stop = nullptr;
  const char *waitMessage = "; second.py:9:1: all_reduce was waiting for rank "
                            "1 over peer memory (in 'mlp')";
};

TEST_F(LonelyGraph, TimesOutAndNamesItsCollectiveAndTheRank) {
  onRankZero([&](cudaGraphExec_t graph) {
    dtensorWorldSetTimeout(world, 0.2);
    EXPECT_THAT(hearFailure(graph),
                AllOf(StartsWith("rank 0 timed out after 0.2 s"),
                      HasSubstr(waitMessage)));
  });
}

TEST_F(LonelyGraph, EndsItsProcessBeforeTheWaitEnds) {
  handlesFailures = false;
  onRankZero(
      [&](cudaGraphExec_t graph) {
        stop = seenPeers->stop;
        signal(SIGABRT, [](int) {
          if (*stop == 0)
            raise(SIGKILL);
        });
        dtensorWorldSetTimeout(world, 0.2);
        cudaGraphLaunch(graph, stream);
        cudaStreamSynchronize(stream);
        ADD_FAILURE() << "a checkpoint would now have " << *value;
      },
      /*killed=*/0);
}

} // namespace

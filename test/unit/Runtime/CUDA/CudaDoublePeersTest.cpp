//===- CudaDoublePeersTest.cpp - The double's kernels that poll -----------===//

#include "Helpers/DoubleKernels.h"
#include "Helpers/OnDouble.h"
#include "Helpers/Ranks.h"

#include <sys/mman.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <set>
#include <thread>

using testing::HasSubstr;

namespace {

/// IR that waits until the i32 at `address` is at least `value`.
std::string await(const std::string &address, int value) {
  return "br label %poll\n poll: %seen = load volatile i32, ptr " + address +
         "\n %enough = icmp sge i32 %seen, " + std::to_string(value) +
         "\n br i1 %enough, label %done, label %poll\n done:\n";
}

/// Every thread waits for `count` of them, with its index in shared memory.
std::string meet(int count) {
  return "store i32 %block, ptr addrspace(3) %slot\n"
         "atomicrmw add ptr %p, i32 1 syncscope(\"device\") monotonic\n" +
         await("%p", count) + R"(
    %kept = load i32, ptr addrspace(3) %slot
    %sum = getelementptr i32, ptr %p, i32 1
    atomicrmw add ptr %sum, i32 %kept monotonic)";
}

/// Sets the variables that make ranks take turns, for as long as it lives.
class TakingTurns {
public:
  TakingTurns(int ranks, int seed) {
    setenv("CUDA_DOUBLE_TURNS", path.c_str(), 1);
    setenv("CUDA_DOUBLE_DEVICES", std::to_string(ranks).c_str(), 1);
    setenv("CUDA_DOUBLE_SEED", std::to_string(seed).c_str(), 1);
  }
  TakingTurns(const TakingTurns &) = delete;
  TakingTurns &operator=(const TakingTurns &) = delete;
  ~TakingTurns() {
    for (const char *name :
         {"CUDA_DOUBLE_TURNS", "CUDA_DOUBLE_DEVICES", "CUDA_DOUBLE_SEED"})
      unsetenv(name);
    std::filesystem::remove(path);
  }

private:
  std::string path = testing::TempDir() + newWorldId();
};

TEST(Polling, LetsOtherWarpsAndBlocksRun) {
  inNewProcess([] {
    int *data = allocate(2);
    ASSERT_EQ(launch(meet(4 * 64), data, 4, 64), "");
    EXPECT_EQ(data[1], 64 * (0 + 1 + 2 + 3));
  });
}

TEST(Polling, ForABlockThatIsNotResidentIsADeadlock) {
  TakingTurns turns(1, 0);
  inNewProcess([] {
    EXPECT_THAT(launch(meet(5), allocate(2), 5, 1), HasSubstr("deadlock"));
  });
}

TEST(Polling, LetsTheHostStopIt) {
  inNewProcess([] {
    int *stop = nullptr;
    ASSERT_EQ(cudaHostAlloc(&stop, 2 * sizeof(int), cudaHostAllocMapped), 0);
    stop[0] = stop[1] = 0;
    // It looks at `stop` only once in 1024 polls of a word that never changes.
    ASSERT_EQ(enqueue(R"(
      br label %start
      start: br label %poll
      poll: %n = phi i32 [1, %start], [%next, %poll], [1, %look]
        load volatile i32, ptr addrspace(3) %slot
        %next = add i32 %n, 1
        %due = icmp eq i32 %n, 1024
        br i1 %due, label %look, label %poll
      look: %stop = load volatile i32, ptr %p
        %stops = icmp ne i32 %stop, 0
        br i1 %stops, label %end, label %poll
      end:)",
                      stop, 6, 64),
              cudaSuccess);
    EXPECT_EQ(cudaStreamQuery(nullptr), cudaErrorNotReady);
    std::jthread watchdog([&] {
      EXPECT_EQ(cudaStreamQuery(nullptr), cudaErrorNotReady);
      std::atomic_ref<int>(*stop).store(1);
    });
    EXPECT_EQ(finish(), "");
  });
}

TEST(PeerAccess, MustBeEnabled) {
  for (bool enables : {false, true})
    inNewProcess([&] {
      int *data = allocate();
      cudaSetDevice(1);
      if (enables) {
        EXPECT_EQ(cudaDeviceEnablePeerAccess(0, 0), cudaSuccess);
        EXPECT_EQ(cudaDeviceEnablePeerAccess(0, 0),
                  cudaErrorPeerAccessAlreadyEnabled);
      }
      EXPECT_EQ(launch("store volatile i32 1, ptr %p", data)
                    .ends_with("without peer access"),
                !enables);
    });
}

using Words = std::array<int, 64>;

/// Runs a kernel on each of two ranks, on words of rank 0, and returns them.
Words runOnTwoRanks(const std::array<std::string, 2> &bodies) {
  struct Shared {
    cudaIpcMemHandle_t handle;
    std::atomic<int> arrivals;
    Words words;
  };
  auto *shared = static_cast<Shared *>(mmap(nullptr, sizeof(Shared),
                                            PROT_READ | PROT_WRITE,
                                            MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  onRanks(2, [&](const char *, int rank) {
    auto arrive = [&](int total) {
      for (++shared->arrivals; shared->arrivals < total;)
        std::this_thread::yield();
    };
    cudaSetDevice(rank);
    void *data = allocate(shared->words.size());
    if (rank == 0)
      EXPECT_EQ(cudaIpcGetMemHandle(&shared->handle, data), cudaSuccess);
    arrive(2);
    EXPECT_EQ(cudaIpcOpenMemHandle(&data, shared->handle,
                                   cudaIpcMemLazyEnablePeerAccess),
              rank ? cudaSuccess : cudaErrorDeviceUninitialized);
    EXPECT_EQ(enqueue(bodies[rank], data, 1, 1), cudaSuccess);
    arrive(4);
    EXPECT_EQ(finish(), "");
    arrive(6);
    if (rank == 0)
      shared->words = *static_cast<Words *>(data);
  });
  Words words = shared->words;
  munmap(shared, sizeof(Shared));
  return words;
}

TEST(Links, CanBeMadeToFail) {
  auto send = [](const char *fault) {
    setenv("CUDA_DOUBLE_LINK", fault, 1);
    Words words = runOnTwoRanks(
        {"", "store volatile <2 x i32> <i32 4, i32 6>, ptr %p, align 8"});
    unsetenv("CUDA_DOUBLE_LINK");
    return std::pair(words[0], words[1]);
  };
  EXPECT_EQ(send(""), std::pair(4, 6));
  EXPECT_EQ(send("corrupt"), std::pair(5, 7));
  EXPECT_EQ(send("drop:2"), std::pair(4, 0));
}

/// What rank 0 may read after it has seen a flag that follows the data.
std::set<int> passMessages(const std::string &between) {
  std::string data = "%data = getelementptr i32, ptr %p, i32 1\n";
  std::set<int> seen;
  std::string sender = data + "store volatile i32 7, ptr %data\n" + between +
                       "\nstore volatile i32 1, ptr %p";
  for (int seed = 0; seed < 24; ++seed) {
    TakingTurns turns(2, seed);
    seen.insert(runOnTwoRanks(
        {data + await("%p", 1) + R"(%value = load volatile i32, ptr %data
           %result = getelementptr i32, ptr %p, i32 2
           store i32 %value, ptr %result)",
         sender})[2]);
  }
  return seen;
}

TEST(Turns, ReorderStoresThatNoFenceOrders) {
  EXPECT_EQ(passMessages(""), std::set({0, 7}));
  EXPECT_EQ(passMessages("fence release"), std::set({7}));
}

TEST(Turns, InterleaveRanksInManyOrders) {
  auto logTurns = [](int rank) {
    return R"(br label %start
      start: br label %loop
      loop: %n = phi i32 [1, %start], [%next, %loop]
        %old = atomicrmw add ptr %p, i32 1 monotonic
        %at = add i32 %old, 1
        %entry = getelementptr i32, ptr %p, i32 %at
        store i32 )" +
           std::to_string(rank) + R"(, ptr %entry
        %next = add i32 %n, 1
        %more = icmp ult i32 %n, 30
        br i1 %more, label %loop, label %end
      end:)";
  };
  std::set<Words> orders;
  for (int seed = 0; seed < 12; ++seed) {
    TakingTurns turns(2, seed);
    orders.insert(runOnTwoRanks({logTurns(0), logTurns(1)}));
  }
  EXPECT_GT(orders.size(), 4U);
}

} // namespace

//===- CudaDoubleTest.cpp - Each of the double's checks fires -------------===//

#include "Helpers/DoubleKernels.h"
#include "Helpers/OnDouble.h"
#include "Helpers/Ranks.h"

#include <cublasLt.h>

#include <set>

using testing::ElementsAreArray;
using testing::HasSubstr;

namespace {

void expectFault(const std::string &body, const char *fault, dim3 block = 64) {
  inNewProcess([&] {
    EXPECT_THAT(launch(body, allocate(64), 1, block), HasSubstr(fault));
    EXPECT_THAT(describe(cudaStreamSynchronize(nullptr)), HasSubstr(fault));
  });
}

constexpr const char *barrier =
    "call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)\n";

constexpr const char *waitForInputs =
    "call void @llvm.nvvm.griddepcontrol.wait()\n";

std::string reverse(const char *between) {
  return std::string("store i32 %tid, ptr addrspace(3) %slot\n") + between + R"(
    %other = sub i32 63, %tid
    %theirs = getelementptr i32, ptr addrspace(3) @shared, i32 %other
    %value = load i32, ptr addrspace(3) %theirs
    store i32 %value, ptr %mine)";
}

std::string onlyLowThreads(const std::string &body) {
  return "%low = icmp ult i32 %tid, 5\n br i1 %low, label %then, label %end\n"
         "then:\n" +
         body + "\nbr label %end\n end:";
}

std::string shuffle(const std::string &mode, int clamp) {
  return "%value = call i32 @llvm.nvvm.shfl.sync." + mode +
         ".i32(i32 -1, i32 %tid, i32 3, i32 " + std::to_string(clamp) +
         ")\n store i32 %value, ptr %mine";
}

void expectResults(const std::string &body, int (*expected)(int thread)) {
  inNewProcess([&] {
    int *data = allocate(64);
    ASSERT_EQ(launch(body, data), "");
    for (int thread = 0; thread < 64; ++thread)
      EXPECT_EQ(data[thread], expected(thread)) << body;
  });
}

TEST(Kernels, ShareMemoryAcrossABarrier) {
  expectResults(reverse(barrier), [](int i) { return 63 - i; });
}

TEST(Kernels, ShuffleWithinAWarp) {
  expectResults(shuffle("bfly", 31), [](int i) { return i ^ 3; });
  expectResults(shuffle("idx", 31), [](int i) { return i / 32 * 32 + 3; });
  expectResults(shuffle("up", 0), [](int i) { return i % 32 < 3 ? i : i - 3; });
  expectResults(shuffle("down", 31),
                [](int i) { return i % 32 > 28 ? i : i + 3; });
}

TEST(Kernels, CallLibdeviceAndRoundToBFloat16) {
  expectResults(R"(%e = call float @__nv_expf(float 7.0)
                   %narrow = fptrunc float %e to bfloat
                   %value = fptosi bfloat %narrow to i32
                   store i32 %value, ptr %mine)",
                [](int) { return 1096; });
}

TEST(Kernels, FaultOnWhatAGpuWouldGetWrong) {
  expectFault(reverse(""), "races in shared memory");
  expectFault(onlyLowThreads(barrier), "does not reach the barrier");
  expectFault(onlyLowThreads(barrier) + barrier, "does not reach the barrier");
  expectFault(onlyLowThreads(shuffle("bfly", 31)), "does not take part");
  expectFault("store i32 0, ptr %mine",
              "thread 64 of block 0 of kernel goes "
              "out of bounds",
              65);
  expectFault("store i32 0, ptr addrspace(3) %slot", "bounds in shared", 65);
  expectFault("%v = load <4 x i32>, ptr %mine, align 16", "not aligned to 16",
              2);
  expectFault("call void @llvm.trap()", "fails an assertion");
}

/// Runs `first`, a kernel that only waits, and `last`, which starts early.
void expectOverlap(const std::string &first, const std::string &last,
                   const testing::Matcher<std::string> &fault,
                   bool middleStartsEarly = true) {
  inNewProcess([&] {
    int *data = allocate(64);
    ASSERT_EQ(enqueue(first, data, 1, 1, false), cudaSuccess);
    ASSERT_EQ(enqueue(waitForInputs, data, 1, 1, middleStartsEarly),
              cudaSuccess);
    ASSERT_EQ(enqueue(last, data, 1, 1, true), cudaSuccess);
    EXPECT_THAT(finish(), fault);
  });
}

TEST(Kernels, ThatStartEarlyMayOverlapWithAWholeChain) {
  std::string read = "%v = load i32, ptr %p\n", write = "store i32 1, ptr %p\n";
  std::string wait = waitForInputs;
  auto isLate = HasSubstr("has not yet waited");
  expectOverlap(write, wait + read, "");
  expectOverlap(read, read + wait + write, "");
  expectOverlap(write, read + wait, isLate);
  expectOverlap(read, write + wait, isLate);
  expectOverlap(write, read + wait, "", /*middleStartsEarly=*/false);
  expectOverlap("", "", HasSubstr("never waits"));
  expectOverlap(
      write,
      wait + R"(call i32 asm "ld.global.nc.u32 $0, [$1];", "=r,l"(ptr %p))",
      isLate);
}

TEST(Kernels, AreRefusedBeyondTheLimits) {
  inNewProcess([] {
    int hostMemory = 0;
    EXPECT_THAT(launch("", nullptr, 0), HasSubstr("cannot have a grid of 0"));
    EXPECT_THAT(launch("", nullptr, {1, 65536}), HasSubstr("1 x 65536"));
    EXPECT_THAT(launch("", nullptr, 1, 129), HasSubstr("at most 128 threads"));
    EXPECT_THAT(launch("%x = cmpxchg ptr %p, i32 0, i32 1 monotonic monotonic",
                       nullptr),
                HasSubstr("cannot run cmpxchg"));
    EXPECT_THAT(launch("store i32 0, ptr %p", &hostMemory),
                HasSubstr("out of bounds"));
  });
}

TEST(Kernels, RunTheirBlocksInSeededOrders) {
  inNewProcess([] {
    std::set<int> last;
    int *data = allocate();
    for (int round = 0; round < 20; ++round) {
      ASSERT_EQ(launch("store i32 %block, ptr %p", data, 8, 1), "");
      last.insert(*data);
    }
    EXPECT_GT(last.size(), 2U);
  });
}

class Streams : public testing::Test {
protected:
  void test(const std::function<void()> &body) {
    inNewProcess([&] {
      first = makeStream(), second = makeStream();
      a = allocate(1, 1), b = allocate(), c = allocate();
      cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
      body();
    });
  }
  cudaError_t order(cudaStream_t awaited, cudaStream_t waiter) {
    cudaEventRecord(event, awaited);
    return cudaStreamWaitEvent(waiter, event, 0);
  }

  cudaStream_t first = nullptr, second = nullptr;
  cudaEvent_t event = nullptr;
  cudaGraph_t graph = nullptr;
  int *a = nullptr, *b = nullptr, *c = nullptr;
};

TEST_F(Streams, DeferWorkAndObeyEvents) {
  test([&] {
    copy(b, a, first);
    order(first, second);
    copy(c, b, second);
    EXPECT_EQ(*b, 0);
    EXPECT_EQ(finish(), "");
    EXPECT_EQ(*c, 1);
  });
}

TEST_F(Streams, InterleaveInSeededOrders) {
  test([&] {
    std::set<int> seen;
    for (int round = 0; round < 20; ++round, *b = 0) {
      copy(b, a, first);
      copy(c, a, second);
      cudaStreamSynchronize(second);
      seen.insert(*b);
      EXPECT_EQ(finish(), "");
    }
    EXPECT_EQ(seen.size(), 2U);
  });
}

TEST_F(Streams, FaultOnAMissingEventOrAnEarlyReuse) {
  test([&] {
    copy(b, a, first);
    copy(c, b, second);
    EXPECT_THAT(finish(), HasSubstr("no event orders them"));
  });
  test([&] {
    copy(b, a, first);
    copy(a, c, second);
    EXPECT_THAT(finish(), HasSubstr("no event orders them"));
  });
  test([&] {
    copy(b, a, first);
    cudaFree(a);
    EXPECT_THAT(finish(), HasSubstr("out of bounds"));
  });
}

TEST_F(Streams, KeepTheRulesOfCapture) {
  test([&] {
    auto begin = [&] {
      return cudaStreamBeginCapture(first, cudaStreamCaptureModeGlobal);
    };
    auto expectBreaks = [&](cudaError_t status, cudaError_t expected) {
      EXPECT_EQ(status, expected);
      EXPECT_EQ(cudaStreamEndCapture(first, &graph),
                cudaErrorStreamCaptureInvalidated);
      begin();
    };
    EXPECT_EQ(cudaStreamBeginCapture(nullptr, cudaStreamCaptureModeGlobal),
              cudaErrorStreamCaptureUnsupported);
    begin();
    EXPECT_EQ(begin(), cudaErrorIllegalState);
    expectBreaks(cudaMalloc(&c, 4), cudaErrorStreamCaptureUnsupported);
    expectBreaks(cudaStreamSynchronize(first),
                 cudaErrorStreamCaptureUnsupported);
    expectBreaks(order(second, first), cudaErrorStreamCaptureIsolation);
    expectBreaks(order(first, nullptr), cudaErrorStreamCaptureImplicit);

    order(first, second);
    copy(b, a, second);
    EXPECT_EQ(cudaStreamEndCapture(second, &graph),
              cudaErrorStreamCaptureUnmatched);
    EXPECT_EQ(cudaStreamEndCapture(first, &graph),
              cudaErrorStreamCaptureUnjoined);
    EXPECT_EQ(cudaStreamWaitEvent(first, event, 0), cudaErrorCapturedEvent);
  });
}

TEST_F(Streams, FaultOnAMissingEdgeInAGraph) {
  test([&] {
    cudaStreamBeginCapture(first, cudaStreamCaptureModeGlobal);
    order(first, second);
    copy(b, a, first);
    copy(c, b, second);
    order(second, first);
    ASSERT_EQ(cudaStreamEndCapture(first, &graph), cudaSuccess);
    cudaGraphExec_t executable = nullptr;
    cudaGraphInstantiateWithFlags(&executable, graph, 0);
    EXPECT_EQ(finish(), "");
    cudaGraphLaunch(executable, nullptr);
    EXPECT_THAT(finish(), HasSubstr("no event orders them"));
  });
}

TEST_F(Streams, UpdateOnlyTheKernelNodesOfALiveGraph) {
  test([&] {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    const cudaGraphNode_t *nodes = nullptr;
    size_t count = 0;
    cudaStreamBeginCapture(first, cudaStreamCaptureModeGlobal);
    copy(b, a, first);
    copy(c, b, first);
    cudaStreamGetCaptureInfo(first, &status, nullptr, nullptr, &nodes, nullptr,
                             &count);
    ASSERT_EQ(count, 1U);
    cudaGraphNode_t lastCopy = nodes[0];
    ASSERT_EQ(cudaStreamEndCapture(first, &graph), cudaSuccess);
    cudaGraphExec_t executable = nullptr;
    cudaGraphInstantiateWithFlags(&executable, graph, 0);
    auto disable = [&] {
      return describe(cudaGraphNodeSetEnabled(executable, lastCopy, 0));
    };
    EXPECT_THAT(disable(), HasSubstr("not a kernel node"));
    cudaGraphDestroy(graph);
    EXPECT_THAT(disable(), HasSubstr("is not valid"));
  });
}

/// d = a * b, of 2 x 3 by 3 x 2, unless a test changes it.
struct Matmul {
  Matmul() {
    cublasLtCreate(&handle);
    cublasLtMatmulDescInit(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    cublasLtMatrixLayoutInit(&aLayout, CUDA_R_32F, 2, 3, 2);
    cublasLtMatrixLayoutInit(&bLayout, CUDA_R_32F, 3, 2, 3);
    cublasLtMatrixLayoutInit(&dLayout, CUDA_R_32F, 2, 2, 2);
    for (int i = 0; i < 6; ++i)
      a[i] = b[i] = static_cast<float>(i);
  }

  template <typename T>
  cublasStatus_t set(cublasLtMatmulDescAttributes_t attribute, T value) {
    return cublasLtMatmulDescSetAttribute(
        &operation, attribute, static_cast<void *>(&value), sizeof(value));
  }

  std::string run(const cublasLtMatmulAlgo_t *algorithm = nullptr) {
    float one = 1, zero = 0;
    cublasStatus_t status = cublasLtMatmul(
        handle, &operation, &one, a, &aLayout, b, &bLayout, &zero, d, &dLayout,
        d, &dLayout, algorithm, workspace, workspace ? 256 : 0, nullptr);
    return status ? cublasLtGetStatusString(status) : finish();
  }

  cublasLtHandle_t handle = nullptr;
  cublasLtMatmulDescOpaque_t operation;
  cublasLtMatrixLayoutOpaque_t aLayout, bLayout, dLayout;
  float *a = allocate<float>(7), *b = allocate<float>(6);
  float *d = allocate<float>(4, NAN);
  char *workspace = nullptr;
};

void expectRefusal(const char *problem, void (*change)(Matmul &)) {
  inNewProcess([&] {
    Matmul matmul;
    change(matmul);
    EXPECT_THAT(matmul.run(), HasSubstr(problem));
  });
}

TEST(Blas, MultipliesColumnMajorMatrices) {
  inNewProcess([] {
    Matmul p;
    ASSERT_EQ(p.run(), "");
    EXPECT_THAT(std::vector(p.d, p.d + 4), ElementsAreArray({10, 13, 28, 40}));
    p.set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_RELU_BIAS);
    p.set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, allocate<float>(2, -12));
    ASSERT_EQ(p.run(), "");
    EXPECT_THAT(std::vector(p.d, p.d + 4), ElementsAreArray({0, 1, 16, 28}));
  });
}

TEST(Blas, KeepsTheRulesOfItsArguments) {
  expectRefusal("less than the 2 rows", [](Matmul &p) {
    cublasLtMatrixLayoutInit(&p.aLayout, CUDA_R_32F, 2, 3, 1);
  });
  expectRefusal("shapes do not agree", [](Matmul &p) {
    p.set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  });
  expectRefusal("no matmul takes", [](Matmul &p) {
    cublasLtMatmulDescInit(&p.operation, CUBLAS_COMPUTE_64F, CUDA_R_32F);
  });
  expectRefusal("batched differently", [](Matmul &p) {
    int32_t count = 2;
    cublasLtMatrixLayoutSetAttribute(
        &p.aLayout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &count, sizeof(count));
  });
  expectRefusal("uninitialized", [](Matmul &p) { p.bLayout = {}; });
  expectRefusal("aligned to 256",
                [](Matmul &p) { p.workspace = allocate<char>(512) + 16; });
  expectRefusal("out of bounds", [](Matmul &p) { ++p.b; });
  expectRefusal("D overlaps A", [](Matmul &p) { p.d = p.a; });
  expectRefusal("aligned to 4", [](Matmul &p) {
    EXPECT_NE(p.set(CUBLASLT_MATMUL_DESC_EPILOGUE, int64_t{4}), 0);
    p.set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
  });
}

TEST(Blas, HoldsAnAlgorithmToItsAlignment) {
  inNewProcess([] {
    Matmul p;
    cublasLtMatmulPreferenceOpaque_t preference;
    cublasLtMatmulPreferenceInit(&preference);
    cublasLtMatmulHeuristicResult_t chosen;
    int count = 0;
    cublasLtMatmulAlgoGetHeuristic(p.handle, &p.operation, &p.aLayout,
                                   &p.bLayout, &p.dLayout, &p.dLayout,
                                   &preference, 1, &chosen, &count);
    EXPECT_EQ(p.run(&chosen.algo), "");
    ++p.a;
    EXPECT_THAT(p.run(&chosen.algo), HasSubstr("aligned to 256"));
  });
}

std::string describe(ncclResult_t status) {
  return status ? ncclGetLastError(nullptr) : "";
}

void onCommunicator(const std::function<void(ncclComm_t, int rank)> &body) {
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  onRanks(2, [&](const char *, int rank) {
    ncclComm_t comm = nullptr;
    cudaSetDevice(rank);
    ASSERT_EQ(describe(ncclCommInitRank(&comm, 2, id, rank)), "");
    body(comm, rank);
  });
}

/// A failed call blocks its stream until the communicator is aborted.
std::string awaitError(ncclComm_t comm) {
  ncclResult_t error = ncclSuccess;
  while (!error && cudaStreamQuery(nullptr) == cudaErrorNotReady)
    ncclCommGetAsyncError(comm, &error);
  std::string message = describe(error);
  EXPECT_EQ(cudaStreamQuery(nullptr), cudaErrorNotReady);
  ncclCommAbort(comm);
  return message + finish();
}

TEST(Nccl, KeepsTheRulesOfItsArguments) {
  onCommunicator([](ncclComm_t comm, int rank) {
    int *data = allocate(4, rank + 1);
    auto gather = [&](int *send, ncclComm_t on) {
      return describe(ncclAllGather(send, data, 2, ncclInt32, on, nullptr));
    };
    EXPECT_THAT(gather(data + 1, comm), HasSubstr("is not in place"));
    EXPECT_THAT(gather(data, nullptr), HasSubstr("is not valid"));
    EXPECT_THAT(describe(ncclSend(data, 1, ncclNumTypes, 1 - rank, comm, {})),
                HasSubstr("type"));
    EXPECT_THAT(describe(ncclSend(data, 1, ncclInt32, 2, comm, {})),
                HasSubstr("has no rank 2"));
    EXPECT_THAT(describe(ncclSend(data, 1, ncclInt32, rank, comm, {})),
                HasSubstr("only within a group"));
    EXPECT_THAT(describe(ncclGroupEnd()), HasSubstr("no group"));
    EXPECT_EQ(gather(data + 2 * rank, comm), "");
    EXPECT_EQ(finish(), "");
    EXPECT_THAT(std::vector(data, data + 4), ElementsAreArray({1, 1, 2, 2}));
    ncclAllReduce(data, data, 5, ncclInt32, ncclSum, comm, nullptr);
    EXPECT_THAT(finish(), HasSubstr("ncclAllReduce goes out of bounds"));
  });
}

TEST(Nccl, NeedsRanksToMakeTheSameCalls) {
  onCommunicator([](ncclComm_t comm, int rank) {
    int *data = allocate();
    ncclAllReduce(data, data, 1, ncclInt32, rank ? ncclMax : ncclSum, comm, {});
    EXPECT_THAT(awaitError(comm), HasSubstr("calls all_reduce(1 x i32, max)"));
  });
}

TEST(Nccl, NeedsRanksToCaptureTogether) {
  onCommunicator([](ncclComm_t comm, int rank) {
    int *data = allocate();
    cudaStream_t stream = rank ? makeStream() : nullptr;
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
    ncclAllReduce(data, data, 1, ncclInt32, ncclSum, comm, stream);
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) {
      cudaGraphInstantiateWithFlags(&executable, graph, 0);
      cudaGraphLaunch(executable, nullptr);
      // The abort would wait for as long as a graph holds one of the
      // communicator's calls.
      cudaGraphExecDestroy(executable);
      cudaGraphDestroy(graph);
    }
    EXPECT_THAT(awaitError(comm), HasSubstr("from different captures"));
  });
}

TEST(Nccl, NeedsAGpuForEachRank) {
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  onRanks(2, [&](const char *, int rank) {
    ncclComm_t comm = nullptr;
    EXPECT_THAT(describe(ncclCommInitRank(&comm, 2, id, rank)),
                HasSubstr("use the same GPU"));
  });
}

} // namespace

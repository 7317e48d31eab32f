//===- GpuImports.cpp - The calls that a GPU program may make -------------===//

#include "CUDA/GpuImports.h"

#include "CUDA/Device.h"
#include "CUDA/Libraries/Convolution.h"
#include "CUDA/Libraries/GpuAttention.h"
#include "CUDA/Libraries/Matmul.h"
#include "CUDA/Libraries/RadixSort.h"
#include "CUDA/Nccl/GuardedNccl.h"
#include "Core/ImportTable.h"
#include "Core/Instance.h"
#include "dtensor/Runtime/ControlFlowABI.h"

using namespace dtensor::runtime;
using Kind = Command::Kind;

/// Calls `body` with this thread's queue, and returns a status for the program.
/// A failure leaves its message in `lastError`.
template <typename Status = int32_t, typename Body>
static Status withQueue(Body body) {
  return static_cast<Status>(statusOf([&] { body(Queue::getCurrent()); }));
}

//===----------------------------------------------------------------------===//
// Kernels and libraries
//===----------------------------------------------------------------------===//

static int32_t queueKernel(void *, int64_t kernel, int64_t blocks,
                           int64_t threads, const uint64_t *arguments,
                           int64_t count) {
  return withQueue([&](Queue &queue) {
    queue.launchProgramKernel(kernel, blocks, threads,
                              {arguments, static_cast<size_t>(count)});
  });
}

static int32_t getArrivals(void *, uint32_t **arrivals) {
  return withQueue([&](Queue &queue) { *arrivals = queue.getArrivals(); });
}

static int32_t queueMatmul(void *, const DTensorMatmul *call) {
  return withQueue([&](Queue &queue) { multiply(queue, *call); });
}

static int32_t queueMatmulGroup(void *, const DTensorMatmul *calls,
                                int64_t count) {
  return withQueue([&](Queue &queue) {
    multiplyTogether(queue, {calls, static_cast<size_t>(count)});
  });
}

static int32_t queueGroupedMatmul(void *, const DTensorGroupedMatmul *call) {
  return withQueue([&](Queue &queue) { multiplyGroups(queue, *call); });
}

static int32_t queueConvolution(void *, const DTensorConvolution *call) {
  return withQueue([&](Queue &queue) { convolve(queue, *call); });
}

static int32_t queueRadixSort(void *, int64_t count, int64_t wordBytes,
                              int64_t firstBit, int64_t endBit) {
  return withQueue([&](Queue &queue) {
    sortScratch(queue, count, wordBytes, firstBit, endBit);
  });
}

static int32_t queueAttention(void *runtime, const DTensorAttention *call) {
  return withQueue([&](Queue &queue) {
    attend(queue, static_cast<Instance *>(runtime)->upgrade(call));
  });
}

//===----------------------------------------------------------------------===//
// Loops and branches
//===----------------------------------------------------------------------===//

/// It makes no command, because a run that reads is never deferred.
static int32_t readDevice(void *runtime, const void *device, int64_t bytes,
                          void *host) {
  return withQueue([&](Queue &queue) {
    std::memset(host, 0, bytes);
    if (queue.getMode() == Queue::Mode::Measure)
      return;
    queue.stopOverlap();
    auto *stream = static_cast<cudaStream_t>(queue.getFrame().computeStream);
    cuda::cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, stream);
    cuda::cudaStreamSynchronize(stream);
    // An abort ends the wait too, and the value could then keep a loop going.
    Device::of(*static_cast<Instance *>(runtime)->getWorld()).checkNotAborted();
  });
}

static int32_t isMeasuring(void *, int64_t *answer) {
  return withQueue(
      [&](Queue &queue) { *answer = queue.getMode() == Queue::Mode::Measure; });
}

//===----------------------------------------------------------------------===//
// Handlers
//===----------------------------------------------------------------------===//

namespace {
struct FallbackCall {
  static constexpr auto kind = Kind::Handler;

  /// `tail` has each buffer, followed by its shape.
  void issue(Words tail, cudaStream_t) const {
    std::vector<DTensorBuffer> buffers;
    while (!tail.empty()) {
      DTensorBuffer &buffer = buffers.emplace_back();
      std::memcpy(&buffer, tail.data(), sizeof(buffer));
      tail = tail.subspan(asWords(buffer).size());
      buffer.shape = reinterpret_cast<const int64_t *>(tail.data());
      tail = tail.subspan(buffer.rank);
    }
    instance->runFallback(id, buffers);
  }

  Instance *instance;
  int64_t id;
};
} // namespace

static int32_t queueFallback(void *runtime, int64_t id,
                             const DTensorBuffer *buffers, int64_t numBuffers) {
  return withQueue([&](Queue &queue) {
    std::vector<uint64_t> tail;
    for (const DTensorBuffer &buffer : std::span(buffers, numBuffers)) {
      size_t at = tail.size();
      tail.resize(at + asWords(buffer).size());
      std::memcpy(&tail[at], &buffer, sizeof(buffer));
      tail.insert(tail.end(), buffer.shape, buffer.shape + buffer.rank);
    }
    queue.push(FallbackCall{static_cast<Instance *>(runtime), id}, tail);
  });
}

/// Calls the stage handler at once, without a command. The order of the calls
/// is kept, because a run that has a stage handler is never deferred.
static int32_t beginStage(void *runtime, int64_t stage) {
  return withQueue([&](Queue &queue) {
    queue.stopOverlap();
    if (queue.getMode() == Queue::Mode::Issue)
      static_cast<Instance *>(runtime)->beginStage(stage);
  });
}

//===----------------------------------------------------------------------===//
// Events and collectives
//===----------------------------------------------------------------------===//

namespace {
template <Kind which>
struct EventCall {
  static constexpr auto kind = which;

  void issue(Words, cudaStream_t stream) const {
    if (kind == Kind::EventRecord)
      cuda::cudaEventRecord(event, stream);
    else
      cuda::cudaStreamWaitEvent(stream, event, cudaEventWaitDefault);
  }

  cudaEvent_t event;
};

/// The command for a call of NCCL's `function`, with one word for each
/// argument. The stored stream is replaced by the one that the command is
/// issued on.
template <Kind which, auto function>
struct NcclCall;

template <Kind which, typename... Parameters,
          ncclResult_t (*function)(Parameters...)>
struct NcclCall<which, function> {
  static constexpr auto kind = which;

  /// The import, which has the type of NCCL's function.
  static ncclResult_t queue(Parameters... arguments) {
    NcclCall call{};
    [[maybe_unused]] uint64_t *next = call.words.data();
    (std::memcpy(next++, static_cast<void *>(&arguments), sizeof(Parameters)),
     ...);
    return withQueue<ncclResult_t>([&](Queue &queue) {
      queue.push(call, {}, queue.getFrame().collectiveStream);
    });
  }

  template <typename T>
  static T read(const uint64_t *word, cudaStream_t stream) {
    T value;
    std::memcpy(static_cast<void *>(&value), word, sizeof(T));
    if constexpr (std::is_same_v<T, cudaStream_t>)
      return stream;
    return value;
  }

  void issue(Words, cudaStream_t stream) const {
    [[maybe_unused]] const uint64_t *next = words.data();
    std::tuple<Parameters...> arguments{read<Parameters>(next++, stream)...};
    if (ncclResult_t status = std::apply(function, arguments))
      fail(cuda::describe("nccl", status));
  }

  std::array<uint64_t, std::max<size_t>(sizeof...(Parameters), 1)> words;
};
} // namespace

static cudaError_t queueRecord(cudaEvent_t event, cudaStream_t stream) {
  return withQueue<cudaError_t>([&](Queue &queue) {
    queue.push(EventCall<Kind::EventRecord>{event}, {}, stream);
  });
}

static cudaError_t queueWait(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return withQueue<cudaError_t>([&](Queue &queue) {
    queue.push(EventCall<Kind::EventWait>{event}, {}, stream);
  });
}

//===----------------------------------------------------------------------===//
// Looking up imports by name
//===----------------------------------------------------------------------===//

static void *findQueuedImport(const std::string &name) {
  static const ImportTable functions = {
      DTENSOR_IMPORT(dtensorLaunchKernel, queueKernel),
      DTENSOR_IMPORT(dtensorGetArrivals, getArrivals),
      DTENSOR_IMPORT(dtensorMatmul, queueMatmul),
      DTENSOR_IMPORT(dtensorMatmulGroup, queueMatmulGroup),
      DTENSOR_IMPORT(dtensorGroupedMatmul, queueGroupedMatmul),
      DTENSOR_IMPORT(dtensorAttention, queueAttention),
      DTENSOR_IMPORT(dtensorConvolution, queueConvolution),
      DTENSOR_IMPORT(dtensorRadixSort, queueRadixSort),
      DTENSOR_IMPORT(dtensorRead, readDevice),
      DTENSOR_IMPORT(dtensorIsMeasuring, isMeasuring),
      DTENSOR_IMPORT(dtensorFallback, queueFallback),
      DTENSOR_IMPORT(dtensorBeginStage, beginStage),
      DTENSOR_IMPORT(cudaEventRecord, queueRecord),
      DTENSOR_IMPORT(cudaStreamWaitEvent, queueWait),
#define NCCL_FUNCTION(name, kind)                                              \
  DTENSOR_IMPORT(name, (NcclCall<Kind::kind, guarded::name>::queue)),
#include "Support/NcclFunctions.def"
  };
  return lookUp(functions, name);
}

/// A program of format 1 calls cudaLaunchKernel and cuBLASLt itself. To stay in
/// order with those calls, its collectives bypass the queue too.
static void *findDirectImport(const std::string &name) {
  static const ImportTable functions = {
#define NCCL_FUNCTION(name, kind) DTENSOR_IMPORT(name, guarded::name),
#include "Support/NcclFunctions.def"
  };
  return lookUp(functions, name);
}

void *dtensor::runtime::findNvidiaFunction(const std::string &name) {
  if (name.starts_with("dtensorMatmul"))
    return cuda::find("cublasLtMatmul");
  if (name == "dtensorRadixSort")
    return cuda::find("dtensorCubSort");
  if (name != "dtensorConvolution")
    return cuda::find(name);
  cuda::require("dtensorGetCudnn");
  return cuda::find("cudnnBackendExecute");
}

void *dtensor::runtime::findGpuImport(const Manifest &manifest,
                                      const std::string &name) {
  // Look in the library even for a queued call, so that a missing library is
  // reported when the program loads and not in the middle of a run.
  void *inLibrary = findNvidiaFunction(name);
  if (manifest.format > 1 || !inLibrary || name.starts_with("dtensor"))
    return findQueuedImport(name);
  void *guardedCall = findDirectImport(name);
  return guardedCall ? guardedCall : inLibrary;
}

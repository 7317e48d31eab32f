//===- Imports.cpp - The functions that programs call ---------------------===//

#include "Imports.h"

#include "Attention.h"
#include "Cuda.h"
#include "Error.h"
#include "Gemm.h"
#include "GpuInstance.h"
#include "GuardedNccl.h"
#include "HostNccl.h"
#include "Threads.h"

#include <map>
#include <string_view>

using namespace dtensor::runtime;

static int32_t runGemm(void *, const DTensorGemm *product) {
  return statusOf([&] { gemm(*product); });
}

static int32_t runGemmGroup(void *, const DTensorGemm *products,
                            int64_t count) {
  return statusOf([&] { gemm({products, static_cast<size_t>(count)}); });
}

static int32_t runKernel(void *, DTensorKernel kernel, const void *arguments,
                         int64_t count, int64_t work) {
  return statusOf([&] {
    forEachRange(count, countThreadsFor(work), [&](int64_t begin, int64_t end) {
      kernel(arguments, begin, end);
    });
  });
}

static int32_t runAttention(void *, const DTensorAttention *call) {
  return statusOf([&] { attention(*call); });
}

static int32_t handOverAttention(void *runtime, const DTensorAttention *call) {
  return statusOf([&] {
    static_cast<GpuInstance *>(static_cast<Instance *>(runtime))
        ->runAttention(*call);
  });
}

static int32_t runFallback(void *runtime, int64_t id,
                           const DTensorBuffer *buffers, int64_t numBuffers) {
  return statusOf([&] {
    static_cast<Instance *>(runtime)->runFallback(
        id, {buffers, static_cast<size_t>(numBuffers)});
  });
}

static int32_t beginStage(void *runtime, int64_t stage) {
  return statusOf([&] { static_cast<Instance *>(runtime)->beginStage(stage); });
}

/// Does not compile unless `function` has the type that a header gives `name`.
#define DTENSOR_IMPORT(name, function)                                         \
  {#name, reinterpret_cast<void *>(static_cast<decltype(&(name))>(function))}

void *dtensor::runtime::findCpuImport(const std::string &name) {
  static const std::map<std::string_view, void *> functions = {
      DTENSOR_IMPORT(dtensorGemm, runGemm),
      DTENSOR_IMPORT(dtensorGemmGroup, runGemmGroup),
      DTENSOR_IMPORT(dtensorParallelFor, runKernel),
      DTENSOR_IMPORT(dtensorAttention, runAttention),
      DTENSOR_IMPORT(dtensorBeginStage, beginStage),
      DTENSOR_IMPORT(dtensorFallback, runFallback),
      DTENSOR_IMPORT(ncclAllReduce, host::allReduce),
      DTENSOR_IMPORT(ncclReduceScatter, host::reduceScatter),
      DTENSOR_IMPORT(ncclAllGather, host::allGather),
      DTENSOR_IMPORT(ncclAlltoAll, host::allToAll),
      DTENSOR_IMPORT(ncclSend, host::send),
      DTENSOR_IMPORT(ncclRecv, host::receive),
      DTENSOR_IMPORT(ncclGroupStart, host::groupStart),
      DTENSOR_IMPORT(ncclGroupEnd, host::groupEnd),
  };
  auto found = functions.find(name);
  return found == functions.end() ? nullptr : found->second;
}

void *dtensor::runtime::findGpuImport(const std::string &name) {
  static const std::map<std::string_view, void *> handlers = {
      DTENSOR_IMPORT(dtensorAttention, handOverAttention),
      DTENSOR_IMPORT(dtensorBeginStage, beginStage),
      DTENSOR_IMPORT(dtensorFallback, runFallback),
      DTENSOR_IMPORT(ncclAllReduce, guarded::allReduce),
      DTENSOR_IMPORT(ncclReduceScatter, guarded::reduceScatter),
      DTENSOR_IMPORT(ncclAllGather, guarded::allGather),
      DTENSOR_IMPORT(ncclAlltoAll, guarded::allToAll),
      DTENSOR_IMPORT(ncclSend, guarded::send),
      DTENSOR_IMPORT(ncclRecv, guarded::receive),
      DTENSOR_IMPORT(ncclGroupStart, guarded::groupStart),
      DTENSOR_IMPORT(ncclGroupEnd, guarded::groupEnd),
  };
  // Also for the calls that we guard, so that a missing NCCL shows on loading.
  void *inLibrary = cuda::find(name);
  auto found = handlers.find(name);
  return found == handlers.end() ? inLibrary : found->second;
}

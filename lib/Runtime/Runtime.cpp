//===- Runtime.cpp - The C interface --------------------------------------===//

#include "dtensor/Runtime/Runtime.h"

#include "CpuInstance.h"
#include "Error.h"
#include "GpuInstance.h"
#include "Loan.h"

#include <dlfcn.h>

using namespace dtensor::runtime;

struct DTensorWorld : World {
  using World::World;
};
struct DTensorProgram : Program {
  using Program::Program;
};
struct DTensorInstance {
  std::unique_ptr<Instance> owned;
};

template <typename T>
static T *required(T *pointer, const char *name) {
  if (!pointer)
    fail("'", name, "' is null");
  return pointer;
}

template <typename T>
static std::span<T> requiredArray(T *data, int64_t size, const char *name) {
  if (size < 0)
    fail("'", name, "' cannot have ", size, " elements");
  return {size > 0 ? required(data, name) : nullptr, static_cast<size_t>(size)};
}

static GpuInstance &onGpu(const DTensorInstance *instance) {
  auto *found =
      dynamic_cast<GpuInstance *>(required(instance, "instance")->owned.get());
  if (!found)
    fail("this is a CPU program; use dtensorInstanceRun");
  return *found;
}

const char *dtensorLastError(void) { return lastError.c_str(); }

int dtensorWorldCreate(const char *id, int64_t size, int64_t rank,
                       double timeoutSeconds, DTensorWorld **world) {
  return statusOf([&] {
    *required(world, "world") = nullptr;
    *world = new DTensorWorld(required(id, "id"), size, rank,
                              Seconds(timeoutSeconds));
  });
}

void dtensorWorldDestroy(DTensorWorld *world) { delete world; }

int dtensorWorldAllGather(DTensorWorld *world, const void *send, void *receive,
                          int64_t bytes) {
  return statusOf([&] {
    if (bytes < 0 || (bytes > 0 && (!send || !receive)))
      fail("cannot gather ", bytes, " bytes from ", send, " into ", receive);
    std::lock_guard lock(required(world, "world")->getMutex());
    world->getEveryone().allGather(static_cast<const std::byte *>(send),
                                   static_cast<std::byte *>(receive), bytes,
                                   ncclUint8);
  });
}

int dtensorWorldMeet(DTensorWorld *world, const void *data, int64_t bytes,
                     DTensorBytes *all) {
  return statusOf([&] {
    auto ours = requiredArray(static_cast<const char *>(data), bytes, "data");
    required(all, "all");
    std::lock_guard lock(required(world, "world")->getMutex());
    for (const std::string &each : world->meet({ours.data(), ours.size()}))
      *all++ = {each.data(), std::ssize(each)};
  });
}

int dtensorProgramLoad(const char *path, DTensorProgram **program) {
  return statusOf([&] {
    *required(program, "program") = nullptr;
    *program = new DTensorProgram(required(path, "path"));
  });
}

void dtensorProgramDestroy(DTensorProgram *program) { delete program; }

const char *dtensorProgramManifest(const DTensorProgram *program) {
  return program ? program->getManifestText() : nullptr;
}

const char *dtensorProgramImportLibrary(const DTensorProgram *program,
                                        int64_t index) {
  Dl_info info;
  if (!program || static_cast<size_t>(index) >= program->getImports().size() ||
      !dladdr(program->getImports()[index], &info))
    return nullptr;
  return info.dli_fname;
}

int dtensorProgramMeasure(const DTensorProgram *program, const int64_t *sizes,
                          int64_t numSizes, int64_t *extents,
                          int64_t numExtents) {
  return statusOf([&] {
    required(program, "program")
        ->measure(requiredArray(sizes, numSizes, "sizes"),
                  requiredArray(extents, numExtents, "extents"));
  });
}

int dtensorInstanceCreate(const DTensorProgram *program, DTensorWorld *world,
                          DTensorInstance **instance) {
  return statusOf([&] {
    *required(instance, "instance") = nullptr;
    if (required(program, "program")->getManifest().isForGpu)
      *instance =
          new DTensorInstance{std::make_unique<GpuInstance>(*program, world)};
    else
      *instance =
          new DTensorInstance{std::make_unique<CpuInstance>(*program, world)};
  });
}

void dtensorInstanceDestroy(DTensorInstance *instance) { delete instance; }

void dtensorInstanceSetFallbackHandler(DTensorInstance *instance,
                                       DTensorFallbackHandler handler,
                                       void *userData) {
  if (instance)
    instance->owned->setFallbackHandler(handler, userData);
}

int dtensorInstanceSetSizes(DTensorInstance *instance, const int64_t *sizes,
                            int64_t numSizes) {
  return statusOf([&] {
    required(instance, "instance")
        ->owned->setSizes(requiredArray(sizes, numSizes, "sizes"));
  });
}

int dtensorInstanceSetThreads(DTensorInstance *instance, int64_t count) {
  return statusOf([&] {
    Instance *any = required(instance, "instance")->owned.get();
    if (auto *onCpu = dynamic_cast<CpuInstance *>(any))
      onCpu->setThreads(count);
  });
}

int dtensorInstanceRun(DTensorInstance *instance, void *const *buffers,
                       int64_t numBuffers) {
  return statusOf([&] {
    required(instance, "instance")
        ->owned->run(requiredArray(buffers, numBuffers, "buffers"));
  });
}

int dtensorInstanceSetAttentionHandler(DTensorInstance *instance,
                                       DTensorAttentionHandler handler,
                                       void *userData) {
  return statusOf(
      [&] { onGpu(instance).setAttentionHandler(handler, userData); });
}

int64_t dtensorInstanceWorkspaceBytes(const DTensorInstance *instance) {
  int64_t bytes = -1;
  statusOf([&] { bytes = onGpu(instance).getLaunchWorkspaceBytes(); });
  return bytes;
}

int dtensorInstanceEnqueue(DTensorInstance *instance, void *const *buffers,
                           int64_t numBuffers, const DTensorLaunch *launch) {
  return statusOf([&] {
    onGpu(instance).enqueue(requiredArray(buffers, numBuffers, "buffers"),
                            *required(launch, "launch"));
  });
}

int dtensorInstanceSynchronize(DTensorInstance *instance, void *stream) {
  return statusOf(
      [&] { onGpu(instance).synchronize(static_cast<cudaStream_t>(stream)); });
}

int64_t dtensorInstanceNumReplays(const DTensorInstance *instance) {
  int64_t count = 0;
  statusOf([&] { count = onGpu(instance).getNumReplays(); });
  return count;
}

int dtensorWorldLendCommunicator(DTensorWorld *world, const DTensorLoan *loan) {
  return statusOf(
      [&] { acceptLoan(*required(world, "world"), *required(loan, "loan")); });
}

int dtensorFindCudaFunction(const char *name, void **function) {
  return statusOf([&] {
    *required(function, "function") = cuda::require(required(name, "name"));
  });
}

//===- Runtime.cpp - The C interface --------------------------------------===//

#include "dtensor/Runtime/Runtime.h"

#include "CPU/CpuImports.h"
#include "CPU/CpuInstance.h"
#include "CUDA/GpuImports.h"
#include "CUDA/GpuInstance.h"
#include "CUDA/Nccl/ExternalCommunicator.h"
#include "Observer.h"
#include "Support/Error.h"
#include "Support/Process.h"
#include "dtensor/Runtime/Replicas.h"
#include "dtensor/Runtime/Transports.h"

#include <dlfcn.h>

using namespace dtensor::runtime;

struct DTensorWorld {
  std::shared_ptr<World> shared;
};
struct DTensorProgram : Program {
  using Program::Program;
};
struct DTensorInstance {
  /// Declared first, so that the world is released after the instance: ending a
  /// world waits until the CUDA graphs of its instances have been destroyed.
  std::shared_ptr<World> world;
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

/// Returns the world, or fails if this process may not use it. Call it before
/// taking any lock, since a forked child may have inherited one that is held.
static World &use(const DTensorWorld *world) {
  required(world, "world")->shared->getPeers().checkCaller();
  return *world->shared;
}

static Instance &use(const DTensorInstance *instance) {
  if (required(instance, "instance")->world)
    instance->world->getPeers().checkCaller();
  return *instance->owned;
}

/// A forked child has none of a world's threads. It must not destroy the world,
/// which would wait for them.
static bool isInherited(const std::shared_ptr<World> &world) {
  return world && world->getPeers().isInherited();
}

static GpuInstance &onGpu(const DTensorInstance *instance) {
  auto *found = dynamic_cast<GpuInstance *>(&use(instance));
  if (!found)
    fail("this is a CPU program; use dtensorInstanceRun");
  return *found;
}

static void *findImport(const Manifest &manifest, const std::string &name) {
  return manifest.isForGpu ? findGpuImport(manifest, name)
                           : findCpuImport(name);
}

static void *findObservedImport(const Manifest &manifest,
                                const std::string &name) {
  void *function = findImport(manifest, name);
  return function ? wrapForObserver(name, function, manifest.isForGpu)
                  : nullptr;
}

const char *dtensorLastError(void) { return lastError.c_str(); }

void dtensorSetLastError(const char *message) {
  lastError = message ? message : "";
}

void dtensorSetInterruptHandler(DTensorInterruptHandler handler) {
  setInterruptHandler(handler);
}

int dtensorWorldCreate(const char *id, int64_t size, int64_t rank,
                       double timeoutSeconds, DTensorWorld **world) {
  return dtensorWorldConnect(id, size, rank, timeoutSeconds, nullptr, world);
}

int dtensorWorldConnect(const char *id, int64_t size, int64_t rank,
                        double timeoutSeconds, const DTensorNetwork *network,
                        DTensorWorld **world) {
  return statusOf([&] {
    *required(world, "world") = nullptr;
    *world = new DTensorWorld{std::make_shared<World>(
        required(id, "id"), size, rank, Seconds(timeoutSeconds), network)};
  });
}

int dtensorWorldConnectThroughStore(const char *id, int64_t size, int64_t rank,
                                    double timeoutSeconds,
                                    const DTensorStore *store,
                                    DTensorWorld **world) {
  return statusOf([&] {
    *required(world, "world") = nullptr;
    *world = new DTensorWorld{std::make_shared<World>(
        required(id, "id"), size, rank, Seconds(timeoutSeconds), nullptr,
        required(store, "store"))};
  });
}

int dtensorWorldSpansHosts(const DTensorWorld *world) {
  return world && world->shared->getPeers().spansHosts();
}

void dtensorWorldDestroy(DTensorWorld *world) {
  if (world && !isInherited(world->shared))
    delete world;
}

int dtensorWorldSetTimeout(DTensorWorld *world, double seconds) {
  return statusOf([&] {
    required(world, "world")->shared->getPeers().setTimeout(Seconds(seconds));
  });
}

void dtensorWorldAbort(DTensorWorld *world, const char *reason) {
  if (world)
    statusOf([&] {
      world->shared->getPeers().abort(reason && *reason ? reason : "aborted");
    });
}

void dtensorWorldLeave(DTensorWorld *world) {
  if (world)
    world->shared->getPeers().leave();
}

int dtensorWorldCheck(DTensorWorld *world) {
  return statusOf([&] {
    const Peers &peers = use(world).getPeers();
    peers.checkNotAborted();
    if (std::string absence = peers.findAbsence(); !absence.empty())
      fail(absence);
  });
}

int dtensorWorldAllGather(DTensorWorld *world, const void *send, void *receive,
                          int64_t bytes) {
  return statusOf([&] {
    if (bytes < 0 || (bytes > 0 && (!send || !receive)))
      fail("cannot gather ", bytes, " bytes from ", send, " into ", receive);
    std::lock_guard lock(use(world).getMutex());
    world->shared->getEveryone().allGather(static_cast<const std::byte *>(send),
                                           static_cast<std::byte *>(receive),
                                           bytes, ncclUint8);
  });
}

int dtensorWorldMeet(DTensorWorld *world, const void *data, int64_t bytes,
                     DTensorBytes *all) {
  return statusOf([&] {
    auto ours = requiredArray(static_cast<const char *>(data), bytes, "data");
    required(all, "all");
    std::lock_guard lock(use(world).getMutex());
    for (const std::string &each :
         world->shared->rendezvous({ours.data(), ours.size()}))
      *all++ = {each.data(), std::ssize(each)};
  });
}

int dtensorProgramLoad(const char *path, DTensorProgram **program) {
  return statusOf([&] {
    *required(program, "program") = nullptr;
    *program = new DTensorProgram(required(path, "path"), findImport);
  });
}

void dtensorProgramDestroy(DTensorProgram *program) { delete program; }

const char *dtensorProgramManifest(const DTensorProgram *program) {
  return program ? program->getManifestText() : nullptr;
}

const char *dtensorProgramImportLibrary(const DTensorProgram *program,
                                        int64_t index) {
  if (!program || static_cast<size_t>(index) >= program->getImports().size())
    return nullptr;
  // A GPU program's import is a wrapper of ours, so name the library behind it.
  const Manifest &manifest = program->getManifest();
  void *function =
      manifest.isForGpu ? findNvidiaFunction(manifest.imports[index]) : nullptr;
  Dl_info info;
  return dladdr(function ? function : program->getImports()[index], &info)
             ? info.dli_fname
             : nullptr;
}

int dtensorProgramSetObserver(DTensorProgram *program, DTensorObserver observer,
                              void *userData) {
  return statusOf([&] {
    required(program, "program")
        ->resolveImports(observer ? findObservedImport : findImport,
                         observer != nullptr);
    setObserver(observer, userData, program->getManifest());
  });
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
    World *ranks = world ? &use(world) : nullptr;
    std::unique_ptr<Instance> owned;
    if (required(program, "program")->getManifest().isForGpu)
      owned = std::make_unique<GpuInstance>(*program, ranks);
    else
      owned = std::make_unique<CpuInstance>(*program, ranks);
    *instance =
        new DTensorInstance{world ? world->shared : nullptr, std::move(owned)};
  });
}

void dtensorInstanceDestroy(DTensorInstance *instance) {
  if (instance && !isInherited(instance->world))
    delete instance;
}

void dtensorInstanceSetFallbackHandler(DTensorInstance *instance,
                                       DTensorFallbackHandler handler,
                                       void *userData) {
  if (instance)
    instance->owned->setFallbackHandler(handler, userData);
}

void dtensorInstanceSetStageHandler(DTensorInstance *instance,
                                    DTensorStageHandler handler,
                                    void *userData) {
  if (instance)
    instance->owned->setStageHandler(handler, userData);
}

int64_t dtensorInstanceRegionBytes(const DTensorInstance *instance,
                                   int64_t index) {
  int64_t bytes = -1;
  statusOf([&] { bytes = use(instance).getRegionBytes(index); });
  return bytes;
}

int dtensorInstanceProvideRegion(DTensorInstance *instance, int64_t index,
                                 void *memory, int64_t bytes) {
  return statusOf([&] { use(instance).provideRegion(index, memory, bytes); });
}

int dtensorInstanceSetSizes(DTensorInstance *instance, const int64_t *sizes,
                            int64_t numSizes) {
  return statusOf(
      [&] { use(instance).setSizes(requiredArray(sizes, numSizes, "sizes")); });
}

int dtensorInstanceSetThreads(DTensorInstance *instance, int64_t count) {
  return statusOf([&] {
    Instance *any = required(instance, "instance")->owned.get();
    if (auto *onCpu = dynamic_cast<CpuInstance *>(any))
      onCpu->setThreads(count);
  });
}

int dtensorInstanceCompareReplicas(DTensorInstance *instance,
                                   const DTensorReplica *replicas,
                                   const uint64_t *stamps, int64_t count) {
  return statusOf([&] {
    use(instance).compareReplicas(requiredArray(replicas, count, "replicas"),
                                  requiredArray(stamps, count, "stamps"));
  });
}

int dtensorWorldConfirmReplicas(DTensorWorld *world) {
  return statusOf([&] {
    std::lock_guard lock(use(world).getMutex());
    if (World::TargetState *state = world->shared->getTargetState().get())
      static_cast<Device *>(state)->confirmReplicas();
  });
}

int dtensorInstanceRun(DTensorInstance *instance, void *const *buffers,
                       int64_t numBuffers) {
  return statusOf([&] {
    auto run = [&] {
      use(instance).run(requiredArray(buffers, numBuffers, "buffers"));
    };
    observeRun(use(instance).getManifest(), std::cref(run));
  });
}

int64_t dtensorInstanceWorkspaceBytes(const DTensorInstance *instance) {
  int64_t bytes = -1;
  statusOf([&] { bytes = onGpu(instance).getLaunchWorkspaceBytes(); });
  return bytes;
}

int64_t dtensorInstanceNextWorkspaceBytes(const DTensorInstance *instance,
                                          void *stream) {
  int64_t bytes = -1;
  statusOf([&] {
    bytes = onGpu(instance).getLaunchWorkspaceBytes(
        static_cast<cudaStream_t>(stream));
  });
  return bytes;
}

int dtensorInstanceEnqueue(DTensorInstance *instance, void *const *buffers,
                           int64_t numBuffers, const DTensorLaunch *launch) {
  return statusOf([&] {
    auto enqueue = [&] {
      onGpu(instance).enqueue(requiredArray(buffers, numBuffers, "buffers"),
                              *required(launch, "launch"));
    };
    observeRun(use(instance).getManifest(), std::cref(enqueue));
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

int dtensorInstanceGetTransport(const DTensorInstance *instance, int64_t group,
                                DTensorTransport *transport) {
  return statusOf([&] {
    const Manifest &manifest = use(instance).getManifest();
    if (group < 0 || group >= std::ssize(manifest.groups))
      fail("the program has ", manifest.groups.size(), " groups, so no group ",
           group);
    *required(transport, "transport") = {"host", ""};
    if (!manifest.isForGpu)
      return;
    const PeerProgram &peers = onGpu(instance).getPeers();
    *transport = {peers.table[group] ? "peer" : "nccl",
                  peers.reasons[group].c_str()};
  });
}

int dtensorWorldSetFailureHandler(DTensorWorld *world,
                                  DTensorFailureHandler handler,
                                  void *userData) {
  return statusOf([&] {
    use(world).setFailureHandler(handler ? std::bind_front(handler, userData)
                                         : World::FailureHandler());
  });
}

void dtensorPauseRecording(void) { pauseRecording(); }
void dtensorResumeRecording(void) { resumeRecording(); }

int dtensorWorldLendCommunicator(DTensorWorld *world, const DTensorLoan *loan) {
  return statusOf(
      [&] { adoptCommunicator(use(world), *required(loan, "loan")); });
}

int dtensorFindCudaFunction(const char *name, void **function) {
  return statusOf([&] {
    *required(function, "function") = cuda::require(required(name, "name"));
  });
}

//===- Runtime.cpp - The C interface --------------------------------------===//

#include "dtensor/Runtime/Runtime.h"

#include "Error.h"
#include "Instance.h"

#include <dlfcn.h>

using namespace dtensor::runtime;

struct DTensorWorld : World {
  using World::World;
};
struct DTensorProgram : Program {
  using Program::Program;
};
struct DTensorInstance : Instance {
  using Instance::Instance;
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
    *instance = new DTensorInstance(*required(program, "program"), world);
  });
}

void dtensorInstanceDestroy(DTensorInstance *instance) { delete instance; }

void dtensorInstanceSetFallbackHandler(DTensorInstance *instance,
                                       DTensorFallbackHandler handler,
                                       void *userData) {
  if (instance)
    instance->setFallbackHandler(handler, userData);
}

int dtensorInstanceSetSizes(DTensorInstance *instance, const int64_t *sizes,
                            int64_t numSizes) {
  return statusOf([&] {
    required(instance, "instance")
        ->setSizes(requiredArray(sizes, numSizes, "sizes"));
  });
}

int dtensorInstanceRun(DTensorInstance *instance, void *const *buffers,
                       int64_t numBuffers) {
  return statusOf([&] {
    required(instance, "instance")
        ->run(numBuffers > 0 ? required(buffers, "buffers") : nullptr,
              numBuffers);
  });
}

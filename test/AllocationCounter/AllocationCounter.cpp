//===- AllocationCounter.cpp - Counts what the runtime allocates ----------===//
//
// Preloaded into dtensor-run, it repeats each rank's run and prints how often
// any thread asked the C library for memory in the second. It prints the same
// for making the instance, which shows that it sees the runtime's calls.
//
//===----------------------------------------------------------------------===//

#include "dtensor/Runtime/Runtime.h"

#include <dlfcn.h>
#include <sys/types.h>

#include <atomic>
#include <cstdio>

static std::atomic<int> numAllocations;

/// Counts a call, and hands it to the library that would have had it.
#define COUNTED(Result, name, parameters, arguments)                           \
  extern "C" Result name parameters noexcept {                                 \
    static auto *const next =                                                  \
        reinterpret_cast<decltype(&(name))>(dlsym(RTLD_NEXT, #name));          \
    ++numAllocations;                                                          \
    return next arguments;                                                     \
  }

COUNTED(void *, malloc, (size_t bytes), (bytes))
COUNTED(void *, calloc, (size_t count, size_t bytes), (count, bytes))
COUNTED(void *, realloc, (void *old, size_t bytes), (old, bytes))
COUNTED(void *, aligned_alloc, (size_t unit, size_t bytes), (unit, bytes))
COUNTED(void *, memalign, (size_t unit, size_t bytes), (unit, bytes))
COUNTED(int, posix_memalign, (void **result, size_t unit, size_t bytes),
        (result, unit, bytes))
COUNTED(void *, mmap,
        (void *at, size_t bytes, int access, int flags, int file, off_t offset),
        (at, bytes, access, flags, file, offset))

template <typename Call>
static int count(const char *what, Call call) {
  int before = numAllocations;
  int status = call();
  std::fprintf(stderr, "allocations %s: %d\n", what, numAllocations - before);
  return status;
}

int dtensorInstanceCreate(const DTensorProgram *program, DTensorWorld *world,
                          DTensorInstance **instance) {
  auto *next = reinterpret_cast<decltype(&dtensorInstanceCreate)>(
      dlsym(RTLD_NEXT, __func__));
  return count("for the instance",
               [&] { return next(program, world, instance); });
}

int dtensorInstanceRun(DTensorInstance *instance, void *const *buffers,
                       int64_t numBuffers) {
  auto *next = reinterpret_cast<decltype(&dtensorInstanceRun)>(
      dlsym(RTLD_NEXT, __func__));
  auto run = [&] { return next(instance, buffers, numBuffers); };
  int status = run();
  if (status == 0)
    status = count("in a steady run", run);
  // A peer that left during the counted run could have its absence described.
  return status != 0 ? status : run();
}

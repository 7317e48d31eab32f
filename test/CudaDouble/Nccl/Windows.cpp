//===- Windows.cpp - Memory that is registered with NCCL ------------------===//

#include "Nccl/Windows.h"

#include "Core/World.h"
#include "Streams.h"

#include <algorithm>
#include <ranges>

using namespace cuda_double;
using namespace dtensor::runtime;

// NOLINTNEXTLINE(readability-identifier-naming): the header declares it.
struct ncclWindow_vidmem {
  Range range;
};

namespace {
struct Windows {
  std::string id;
  int size, rank;
  /// Registration has its own connections, as in NCCL, so it is not ordered
  /// with the collectives on streams.
  std::shared_ptr<World> bootstrap = nullptr;
  std::map<int64_t, ncclWindow_vidmem> registered = {};
  int64_t numRegistered = 0;
};

struct State {
  std::map<ncclComm_t, Windows> communicators;
  /// Those of ncclMemAlloc.
  std::map<void *, Range> allocations;
};
} // namespace

static Windows &getWindows(ncclComm_t communicator) {
  auto &all = getGlobal<State>().communicators;
  require(all.contains(communicator), ncclInvalidArgument, communicator,
          " is no communicator");
  return all.at(communicator);
}

void cuda_double::openWindows(ncclComm_t communicator, ncclUniqueId id,
                              int size, int rank) {
  getGlobal<State>().communicators[communicator] = {
      concat(id.internal, "-windows"), size, rank};
}

void cuda_double::closeWindows(ncclComm_t communicator) {
  getGlobal<State>().communicators.erase(communicator);
}

WindowOffset cuda_double::findWindow(ncclComm_t communicator, Range buffer) {
  for (auto &[number, window] : getWindows(communicator).registered) {
    if (!window.range.overlaps(buffer))
      continue;
    require(window.range.contains(buffer), ncclInvalidArgument, "the ", buffer,
            " lie only partly in a window");
    return {number, buffer.begin - window.range.begin};
  }
  return {};
}

void cuda_double::checkWindow(ncclComm_t communicator, WindowOffset place) {
  require(place.window == 0 ||
              getWindows(communicator).registered.contains(place.window),
          cudaErrorIllegalAddress,
          "a collective runs after its window has been deregistered");
}

ncclResult_t ncclMemAlloc(void **data, size_t bytes) {
  CUDA_DOUBLE_SERVE(ncclResult_t, {
    checkSafeDuringCapture();
    require(std::cmp_less_equal(
                bytes, getSetting("CUDA_DOUBLE_NCCL_BYTES", INT64_MAX)),
            ncclUnhandledCudaError, "out of memory");
    *data = getGlobal<Memory>().allocate(bytes, Memory::Kind::Device);
    getGlobal<State>().allocations[*data] = {*data, bytes};
  });
}

ncclResult_t ncclMemFree(void *data) {
  CUDA_DOUBLE_SERVE(ncclResult_t, {
    checkSafeDuringCapture();
    require(getGlobal<State>().allocations.erase(data), ncclInvalidArgument,
            data, " is not from ncclMemAlloc");
    getGlobal<Memory>().remove(data, Memory::Kind::Device);
  });
}

static void checkRegistrable(Range range, int flags) {
  checkSafeDuringCapture();
  require(getSetting("CUDA_DOUBLE_WINDOWS", 1), ncclUnhandledCudaError,
          "this device has no windows");
  require(flags == NCCL_WIN_COLL_SYMMETRIC, ncclInvalidArgument,
          "the double has only symmetric windows");
  auto holds = [&](Range allocation) {
    return allocation.contains(range) &&
           (range.begin - allocation.begin) % NCCL_WIN_REQUIRED_ALIGNMENT == 0;
  };
  require(std::ranges::any_of(
              std::views::values(getGlobal<State>().allocations), holds),
          ncclInvalidArgument, "the ", range,
          " are not an aligned part of memory from ncclMemAlloc");
}

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *data, size_t bytes,
                                    ncclWindow_t *window, int flags) {
  Windows ours;
  if (int refusal = serve("checkWindow", [&] {
        checkRegistrable({data, bytes}, flags);
        ours = getWindows(comm);
      }))
    return static_cast<ncclResult_t>(refusal);
  // Waiting for the other ranks must happen without the lock.
  std::vector<size_t> sizes;
  int failed = statusOf([&] {
    if (!ours.bootstrap)
      ours.bootstrap =
          std::make_shared<World>(ours.id, ours.size, ours.rank, Seconds(600));
    sizes = ours.bootstrap->gather(bytes);
  });
  CUDA_DOUBLE_SERVE(ncclResult_t, {
    Windows &windows = getWindows(comm);
    windows.bootstrap = ours.bootstrap;
    require(!failed, ncclSystemError, lastError);
    require(std::ranges::count(sizes, bytes) == ours.size, ncclInvalidUsage,
            "the ranks register windows of different sizes");
    *window = &(windows.registered[++windows.numRegistered] = {{data, bytes}});
  });
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window) {
  CUDA_DOUBLE_SERVE(ncclResult_t, {
    checkSafeDuringCapture();
    require(std::erase_if(getWindows(comm).registered,
                          [&](auto &each) { return &each.second == window; }),
            ncclInvalidArgument, window, " is no window of the communicator");
  });
}

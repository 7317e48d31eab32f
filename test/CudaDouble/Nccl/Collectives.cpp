//===- Collectives.cpp - NCCL's communicators and calls -------------------===//
//
// A call reads its input when it starts, goes through the host transport on a
// thread of its own, and writes its output when it ends. As in NCCL, one that
// fails gives an asynchronous error and blocks its stream until it is aborted.
//
//===----------------------------------------------------------------------===//

#include "Core/World.h"
#include "Nccl/Windows.h"
#include "Streams.h"
#include "Support/Numbers.h"
#include "Transport/HostNccl.h"
#include "Transport/Reduce.h"
#include "llvm/ADT/ScopeExit.h"

#include <array>
#include <csignal>
#include <cstring>
#include <thread>

using namespace cuda_double;
using namespace dtensor::runtime;

// NOLINTNEXTLINE(readability-identifier-naming): the header declares it.
struct ncclComm {
  std::shared_ptr<World> world;
  int device = currentDevice;
  int64_t numCaptured = 0;
  std::string asyncError = {};
  /// Aborting and revoking both end the communicator's calls, but only aborting
  /// frees it.
  bool isAborted = false, isRevoked = false;
  bool isBlocking = getSetting("NCCL_COMM_BLOCKING", 1) != 0;
  bool mixesWithGraphs = getSetting("NCCL_GRAPH_MIXING_SUPPORT", 1) != 0;
  /// Whether a non-blocking call has yet to reach its stream.
  bool isInProgress = false;
  /// Calls that a thread has begun, and whose group has not returned.
  int numOpenCalls = 0;
  Past lastGraphLaunch = {};
  /// Each captured call holds a copy, so this shows whether any graph still
  /// uses the communicator.
  std::shared_ptr<char> graphToken = std::make_shared<char>();
};

namespace {

struct Call {
  enum class Kind { AllReduce, ReduceScatter, AllGather, AllToAll, Send, Recv };

  Kind kind;
  const char *name;
  const void *send;
  void *receive;
  size_t count;
  ncclDataType_t type;
  ncclRedOp_t op = ncclSum;
  int peer = 0;

  std::shared_ptr<ncclComm> communicator = {};
  /// Which of the communicator's captured calls this is, or 0.
  int64_t capture = 0;
  /// Where the input and the output lie. In place, both have the offset of the
  /// larger, which is the one that must be the same on all ranks.
  std::array<WindowOffset, 2> windows = {};
  bool isInPlace = false;
  std::vector<std::byte> input = {}, output = {};

  bool isPointToPoint() const { return kind >= Kind::Send; }
  /// Whether NCCL 2.28 would run a symmetric kernel.
  bool isSymmetric() const {
    bool sumsFloats =
        kind <= Kind::ReduceScatter && op == ncclSum &&
        (type == ncclFloat16 || type == ncclBfloat16 || type == ncclFloat32);
    return windows[0].window && windows[1].window &&
           (sumsFloats || kind == Kind::AllGather);
  }
  size_t getBlockBytes() const { return count * sizeOf(type); }
  size_t getBytes(Kind none, Kind whole) const {
    size_t blocks = kind == whole || kind == Kind::AllToAll
                        ? communicator->world->getSize()
                        : kind != none;
    return blocks * getBlockBytes();
  }
  size_t getSendBytes() const {
    return getBytes(Kind::Recv, Kind::ReduceScatter);
  }
  size_t getReceiveBytes() const {
    return getBytes(Kind::Send, Kind::AllGather);
  }
};
using Kind = Call::Kind;

struct Group {
  int depth = 0;
  std::vector<Call> calls;
  cudaStream_t stream = nullptr;
};

/// An NCCL group that is in flight.
struct Flight {
  std::vector<Call> calls;
  std::string error;
  std::atomic<bool> hasLanded = false;
};

} // namespace

static thread_local Group group;
/// The `graphToken` of each communicator that this thread is ending.
static thread_local std::vector<std::weak_ptr<char>> ending;

/// As in NCCL, destroying or aborting a communicator blocks for as long as a
/// graph holds one of its calls.
static ncclResult_t awaitGraphs(int status) {
  for (; group.depth == 0 && !ending.empty(); ending.pop_back())
    while (!ending.back().expired())
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return static_cast<ncclResult_t>(status);
}

static Handles<ncclComm> &getCommunicators() { return getHandles<ncclComm>(); }

/// NCCL's max and min may drop a NaN. The double's always do, so that no test
/// can rely on getting one.
template <typename T>
static void replaceNaNs(std::vector<std::byte> &bytes, float by) {
  for (T &value :
       std::span(reinterpret_cast<T *>(bytes.data()), bytes.size() / sizeof(T)))
    if (std::isnan(static_cast<Wide<T>>(value)))
      value = static_cast<T>(by);
}

static void readInput(Call &call, Footprint &footprint) {
  for (WindowOffset place : call.windows)
    checkWindow(call.communicator.get(), place);
  if (call.isSymmetric())
    count(call.isInPlace ? "symmetricInPlace" : "symmetricOutOfPlace", 1);
  footprint.add({call.send, call.getSendBytes()}, false, call.name);
  footprint.add({call.receive, call.getReceiveBytes()}, true, call.name);
  const auto *send = static_cast<const std::byte *>(call.send);
  call.input.assign(send, send + call.getSendBytes());
  call.output.resize(call.getReceiveBytes());
  if (call.op != ncclMax && call.op != ncclMin)
    return;
  float identity = call.op == ncclMax ? -INFINITY : INFINITY;
  if (call.type == ncclFloat16)
    replaceNaNs<Float16>(call.input, identity);
  else if (call.type == ncclBfloat16)
    replaceNaNs<BFloat16>(call.input, identity);
  else if (call.type == ncclFloat32)
    replaceNaNs<float>(call.input, identity);
  else if (call.type == ncclFloat64)
    replaceNaNs<double>(call.input, identity);
}

static ncclResult_t transport(Call &call) {
  World &world = *call.communicator->world;
  auto *ranks = reinterpret_cast<ncclComm_t>(&world.getEveryone());
  void *in = call.input.data(), *out = call.output.data();
  if (!call.isPointToPoint())
    for (int64_t capture : world.gather(call.capture))
      if (capture != call.capture)
        fail("the ranks launch ", call.name, " from different captures");
  if (!call.isPointToPoint())
    for (const auto &windows : world.gather(call.windows))
      if (windows != call.windows)
        fail("the ranks call ", call.name, " at different offsets of windows");
  switch (call.kind) {
  case Kind::AllReduce:
    return host::ncclAllReduce(in, out, call.count, call.type, call.op, ranks,
                               {});
  case Kind::ReduceScatter:
    return host::ncclReduceScatter(in, out, call.count, call.type, call.op,
                                   ranks, {});
  case Kind::AllGather:
    return host::ncclAllGather(in, out, call.count, call.type, ranks, {});
  case Kind::AllToAll:
    return host::ncclAlltoAll(in, out, call.count, call.type, ranks, {});
  case Kind::Send:
    return host::ncclSend(in, call.count, call.type, call.peer, ranks, {});
  case Kind::Recv:
    break;
  }
  return host::ncclRecv(out, call.count, call.type, call.peer, ranks, {});
}

/// Transfers the data of a group, on a thread that does not hold the double's
/// lock.
static void fly(Flight &flight) {
  auto transportAll = [&] {
    std::vector<std::unique_lock<std::recursive_mutex>> locks;
    host::ncclGroupStart();
    for (Call &call : flight.calls) {
      locks.emplace_back(call.communicator->world->getMutex());
      if (transport(call) != ncclSuccess)
        fail(lastError);
    }
    if (host::ncclGroupEnd() != ncclSuccess)
      fail(lastError);
  };
  if (statusOf(transportAll))
    flight.error = lastError;
  flight.hasLanded = true;
  getGlobal<Scheduler>().wake();
}

static bool isAborted(const Call &call) {
  return call.communicator->isAborted || call.communicator->isRevoked;
}

static bool land(Flight &flight) {
  if (std::ranges::any_of(flight.calls, isAborted))
    return true;
  if (!flight.hasLanded)
    return false;
  for (Call &call : flight.calls)
    if (flight.error.empty())
      std::ranges::copy(call.output, static_cast<std::byte *>(call.receive));
    else
      call.communicator->asyncError = flight.error;
  return flight.error.empty();
}

static Work::Poll takeOff(const std::vector<Call> &calls,
                          Footprint &footprint) {
  static const bool isIdle = getSetting("CUDA_DOUBLE_IDLE", 0);
  if (isIdle || std::ranges::any_of(calls, isAborted))
    return nullptr;
  auto flight = std::make_shared<Flight>();
  flight->calls = calls;
  // The calls of a group run at the same time.
  std::vector<Footprint> earlier;
  for (Call &call : flight->calls) {
    Footprint own;
    readInput(call, own);
    for (const Footprint &other : earlier) {
      Range shared = own.findConflict(other);
      require(shared.begin == shared.end, cudaErrorLaunchFailure, call.name,
              " races with another call of its group on the ", shared);
    }
    footprint.add(earlier.emplace_back(std::move(own)));
  }
  std::thread([flight] { fly(*flight); }).detach();
  return [flight] { return land(*flight) ? Progress::Ends : Progress::Waits; };
}

static void launch(Group ended) {
  std::vector<std::shared_ptr<char>> tokens;
  for (Call &call : ended.calls) {
    ncclComm &communicator = *call.communicator;
    if (!isCapturing(ended.stream)) {
      require(communicator.mixesWithGraphs ||
                  getGlobal<Scheduler>().isDone(communicator.lastGraphLaunch),
              ncclInvalidUsage, call.name, " is launched while a graph uses ",
              "its communicator, with NCCL_GRAPH_MIXING_SUPPORT=0");
      continue;
    }
    if (!call.isPointToPoint())
      call.capture = ++communicator.numCaptured;
    tokens.push_back(communicator.graphToken);
  }
  submit(ended.stream, {ended.calls.front().name,
                        [calls = ended.calls, tokens](Footprint &footprint) {
                          return takeOff(calls, footprint);
                        },
                        [calls = ended.calls](const Past &end) {
                          for (const Call &call : calls)
                            call.communicator->lastGraphLaunch = end;
                        }});
}

/// What a non-blocking communicator does after its call has returned.
static void launchLater(const Group &ended) {
  for (const Call &call : ended.calls)
    call.communicator->isInProgress = true;
  std::thread([ended] {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    int failed = serve("launchLater", [&] { launch(ended); });
    std::lock_guard lock(getGlobal<std::mutex>());
    for (const Call &call : ended.calls) {
      call.communicator->isInProgress = false;
      if (failed)
        call.communicator->asyncError = lastRefusal;
    }
  }).detach();
}

static void submitGroup() {
  Group ended = std::exchange(group, {});
  if (ended.calls.empty())
    return;
  llvm::scope_exit leave([&] {
    for (const Call &call : ended.calls)
      --call.communicator->numOpenCalls;
  });
  if (ended.calls.front().communicator->isBlocking)
    return launch(ended);
  launchLater(ended);
  refuse(ncclInProgress, "the call is in progress");
}

static std::shared_ptr<ncclComm> getReady(ncclComm_t handle) {
  auto communicator = getCommunicators().get(handle, ncclInvalidArgument);
  require(!communicator->isInProgress, ncclInvalidArgument,
          "the communicator's previous call is still in progress");
  return communicator;
}

/// Finds the buffers' windows. Buffers may overlap only in the way that NCCL
/// calls in place.
static void locateBuffers(Call &call) {
  Range send(call.send, call.getSendBytes());
  Range receive(call.receive, call.getReceiveBytes());
  size_t own = call.communicator->world->getRank() * call.getBlockBytes();
  call.isInPlace =
      (call.kind == Kind::AllReduce && send.begin == receive.begin) ||
      (call.kind == Kind::AllGather && send.begin == receive.begin + own) ||
      (call.kind == Kind::ReduceScatter && receive.begin == send.begin + own);
  require(call.isInPlace || !send.overlaps(receive), ncclInvalidArgument,
          call.name, " has buffers that overlap, but is not in place");
  if (call.isInPlace)
    send = receive = call.kind == Kind::AllGather ? receive : send;
  call.windows = {findWindow(call.communicator.get(), send),
                  findWindow(call.communicator.get(), receive)};
}

static ncclResult_t add(Call call, ncclComm_t handle, cudaStream_t stream) {
  return static_cast<ncclResult_t>(serve(call.name, [&] {
    call.communicator = getReady(handle);
    require(!call.communicator->isRevoked, ncclInvalidUsage,
            "the communicator was revoked");
    const World &world = *call.communicator->world;
    if (statusOf([&] { concat(nameOf(call.type), nameOf(call.op)); }))
      refuse(ncclInvalidArgument, lastError);
    require(call.peer >= 0 && call.peer < world.getSize(), ncclInvalidArgument,
            "the communicator has no rank ", call.peer);
    require(!call.isPointToPoint() || call.peer != world.getRank() ||
                group.depth > 0,
            ncclInvalidUsage, "a rank can message itself only within a group");
    for (const void *buffer :
         {call.send, static_cast<const void *>(call.receive)})
      require(reinterpret_cast<uintptr_t>(buffer) % sizeOf(call.type) == 0,
              ncclInvalidArgument, buffer, " is not aligned to its elements");
    locateBuffers(call);
    require(group.calls.empty() || group.stream == stream, ncclInvalidUsage,
            "the double takes one stream for each group");
    group.stream = stream;
    ++call.communicator->numOpenCalls;
    group.calls.push_back(std::move(call));
    if (group.depth == 0)
      submitGroup();
  }));
}

ncclResult_t ncclAllReduce(const void *send, void *receive, size_t count,
                           ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
  return add({Kind::AllReduce, __func__, send, receive, count, type, op}, comm,
             stream);
}

ncclResult_t ncclReduceScatter(const void *send, void *receive, size_t count,
                               ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  return add({Kind::ReduceScatter, __func__, send, receive, count, type, op},
             comm, stream);
}

ncclResult_t ncclAllGather(const void *send, void *receive, size_t count,
                           ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return add({Kind::AllGather, __func__, send, receive, count, type}, comm,
             stream);
}

ncclResult_t ncclAlltoAll(const void *send, void *receive, size_t count,
                          ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  return add({Kind::AllToAll, __func__, send, receive, count, type}, comm,
             stream);
}

ncclResult_t ncclSend(const void *data, size_t count, ncclDataType_t type,
                      int peer, ncclComm_t comm, cudaStream_t stream) {
  return add({Kind::Send, __func__, data, nullptr, count, type, ncclSum, peer},
             comm, stream);
}

ncclResult_t ncclRecv(void *data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return add({Kind::Recv, __func__, nullptr, data, count, type, ncclSum, peer},
             comm, stream);
}

ncclResult_t ncclGroupStart() {
  CUDA_DOUBLE_SERVE(ncclResult_t, { ++group.depth; });
}

ncclResult_t ncclGroupEnd() {
  return awaitGraphs(serve(__func__, [] {
    require(group.depth > 0, ncclInvalidUsage, "no group has been started");
    if (--group.depth == 0)
      submitGroup();
  }));
}

ncclResult_t ncclGetVersion(int *version) {
  CUDA_DOUBLE_SERVE(ncclResult_t, {
    *version = getSetting("CUDA_DOUBLE_NCCL_VERSION", NCCL_VERSION_CODE);
  });
}

const char *ncclGetErrorString(ncclResult_t status) {
  return status == ncclSuccess ? "no error" : "NCCL error";
}

const char *ncclGetLastError(ncclComm_t) { return lastRefusal.c_str(); }

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  CUDA_DOUBLE_SERVE(ncclResult_t, {
    *id = {};
    World::makeId().copy(id->internal, sizeof(id->internal) - 1);
  });
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id,
                              int rank) {
  if (auto number = static_cast<int>(getSetting("CUDA_DOUBLE_INIT_SIGNAL", 0)))
    raise(number);
  // Joining the other ranks blocks, so it must happen without the lock.
  std::shared_ptr<World> world;
  std::vector<int> devices;
  int failed = statusOf([&] {
    world = std::make_shared<World>(id.internal, size, rank, Seconds(600));
    devices = world->gather(currentDevice);
  });
  CUDA_DOUBLE_SERVE(ncclResult_t, {
    require(!failed, ncclSystemError, lastError);
    checkSafeDuringCapture();
    std::ranges::sort(devices);
    require(std::ranges::adjacent_find(devices) == devices.end(),
            ncclInvalidUsage, "two ranks of a communicator use the same GPU");
    *comm = getCommunicators().create(ncclComm{world});
    openWindows(*comm, id, size, rank);
    require((*comm)->isBlocking, ncclInProgress, "the call is in progress");
  });
}

ncclResult_t ncclCommCount(ncclComm_t comm, int *count) {
  CUDA_DOUBLE_SERVE(ncclResult_t, {
    *count =
        getCommunicators().get(comm, ncclInvalidArgument)->world->getSize();
  });
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank) {
  CUDA_DOUBLE_SERVE(ncclResult_t, {
    *rank = getCommunicators().get(comm, ncclInvalidArgument)->world->getRank();
  });
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *device) {
  CUDA_DOUBLE_SERVE(ncclResult_t, {
    *device = getCommunicators().get(comm, ncclInvalidArgument)->device;
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) {
  CUDA_DOUBLE_SERVE(ncclResult_t, {
    const ncclComm &state = *getCommunicators().get(comm, ncclInvalidArgument);
    const std::string &message = state.asyncError;
    *error = message.empty() ? ncclSuccess : ncclRemoteError;
    if (state.isInProgress)
      *error = ncclInProgress;
    if (!message.empty())
      lastRefusal = "[test double] " + message;
  });
}

static ncclResult_t end(const char *name, ncclComm_t handle, bool aborts) {
  return awaitGraphs(serve(name, [&] {
    auto communicator = getCommunicators().get(handle, ncclInvalidArgument);
    if (communicator->numOpenCalls > 0) {
      // Real NCCL would not notice, and the thread inside would use freed
      // memory.
      std::fprintf(
          stderr,
          "[test double] %s frees a communicator that a thread is inside\n",
          name);
      std::abort();
    }
    communicator->isAborted = aborts;
    ending.emplace_back(std::exchange(communicator->graphToken, nullptr));
    closeWindows(handle);
    getCommunicators().destroy(handle);
  }));
}

ncclResult_t ncclCommRevoke(ncclComm_t comm, int) {
  CUDA_DOUBLE_SERVE(ncclResult_t, {
    getCommunicators().get(comm, ncclInvalidArgument)->isRevoked = true;
  });
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  return end(__func__, comm, /*aborts=*/true);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return end(__func__, comm, /*aborts=*/false);
}

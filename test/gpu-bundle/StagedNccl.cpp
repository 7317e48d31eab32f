//===- StagedNccl.cpp - NCCL's calls, through the host --------------------===//
//
// NCCL wants a GPU for each rank. With this in its place, ranks can share one,
// and so the bundle checks each rank's kernels on a machine that has too few.
// Every call waits for its stream and goes through the host transport.
//
//===----------------------------------------------------------------------===//

#include "Error.h"
#include "HostNccl.h"
#include "Reduce.h"
#include "World.h"
#include "dtensor/Runtime/Runtime.h"

#include <list>

using namespace dtensor::runtime;

namespace {
/// A call whose result is yet to go back to the device.
struct Staged {
  std::vector<std::byte> input, output;
  void *receive;
  cudaStream_t stream;
};
} // namespace

static thread_local std::list<Staged> staged;
static thread_local int groupDepth = 0;

template <typename Function>
static Function *find(const char *name) {
  void *function = nullptr;
  if (dtensorFindCudaFunction(name, &function))
    fail(dtensorLastError());
  return reinterpret_cast<Function *>(function);
}

static void copy(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                 cudaStream_t stream) {
  static auto *enqueue = find<decltype(cudaMemcpyAsync)>("cudaMemcpyAsync");
  static auto *wait =
      find<decltype(cudaStreamSynchronize)>("cudaStreamSynchronize");
  cudaError_t status = enqueue(to, from, bytes, kind, stream);
  if (!status)
    status = wait(stream);
  if (status)
    fail("a staged copy failed: ",
         find<decltype(cudaGetErrorString)>("cudaGetErrorString")(status));
}

static World &getWorld(ncclComm_t comm) {
  if (!comm)
    fail("the communicator is null");
  return *reinterpret_cast<World *>(comm);
}

template <typename Body>
static ncclResult_t resultOf(Body body) {
  return statusOf(body) ? ncclSystemError : ncclSuccess;
}

enum class Blocks { None, One, All };

/// `call` takes host buffers and the host transport's communicator.
template <typename Call>
static ncclResult_t stage(const void *send, Blocks sent, void *receive,
                          Blocks received, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream, Call call) {
  ncclGroupStart();
  ncclResult_t status = resultOf([&] {
    World &world = getWorld(comm);
    auto allocate = [&](Blocks blocks) {
      size_t n =
          blocks == Blocks::All ? world.getSize() : blocks == Blocks::One;
      return std::vector<std::byte>(n * count * sizeOf(type));
    };
    Staged &own = staged.emplace_back(
        Staged{allocate(sent), allocate(received), receive, stream});
    copy(own.input.data(), send, own.input.size(), cudaMemcpyDeviceToHost,
         stream);
    if (call(own.input.data(), own.output.data(),
             reinterpret_cast<ncclComm_t>(&world.getEveryone())))
      fail(lastError);
  });
  ncclResult_t ending = ncclGroupEnd();
  return status ? status : ending;
}

ncclResult_t ncclGroupStart() {
  ++groupDepth;
  return host::groupStart();
}

ncclResult_t ncclGroupEnd() {
  ncclResult_t status = host::groupEnd();
  groupDepth = std::max(groupDepth - 1, 0);
  if (groupDepth > 0)
    return status;
  std::list<Staged> calls = std::exchange(staged, {});
  return status ? status : resultOf([&] {
    for (const Staged &call : calls)
      copy(call.receive, call.output.data(), call.output.size(),
           cudaMemcpyHostToDevice, call.stream);
  });
}

ncclResult_t ncclAllReduce(const void *send, void *receive, size_t count,
                           ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
  return stage(send, Blocks::One, receive, Blocks::One, count, type, comm,
               stream, [&](void *in, void *out, ncclComm_t ranks) {
                 return host::allReduce(in, out, count, type, op, ranks, {});
               });
}

ncclResult_t ncclReduceScatter(const void *send, void *receive, size_t count,
                               ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  return stage(send, Blocks::All, receive, Blocks::One, count, type, comm,
               stream, [&](void *in, void *out, ncclComm_t ranks) {
                 return host::reduceScatter(in, out, count, type, op, ranks,
                                            {});
               });
}

ncclResult_t ncclAllGather(const void *send, void *receive, size_t count,
                           ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return stage(send, Blocks::One, receive, Blocks::All, count, type, comm,
               stream, [&](void *in, void *out, ncclComm_t ranks) {
                 return host::allGather(in, out, count, type, ranks, {});
               });
}

ncclResult_t ncclAlltoAll(const void *send, void *receive, size_t count,
                          ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  return stage(send, Blocks::All, receive, Blocks::All, count, type, comm,
               stream, [&](void *in, void *out, ncclComm_t ranks) {
                 return host::allToAll(in, out, count, type, ranks, {});
               });
}

ncclResult_t ncclSend(const void *data, size_t count, ncclDataType_t type,
                      int peer, ncclComm_t comm, cudaStream_t stream) {
  return stage(data, Blocks::One, nullptr, Blocks::None, count, type, comm,
               stream, [&](void *in, void *, ncclComm_t ranks) {
                 return host::send(in, count, type, peer, ranks, {});
               });
}

ncclResult_t ncclRecv(void *data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return stage(nullptr, Blocks::None, data, Blocks::One, count, type, comm,
               stream, [&](void *, void *out, ncclComm_t ranks) {
                 return host::receive(out, count, type, peer, ranks, {});
               });
}

ncclResult_t ncclGetVersion(int *version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  *id = {};
  World::makeId().copy(id->internal, sizeof(id->internal) - 1);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id,
                              int rank) {
  return resultOf([&] {
    *comm = reinterpret_cast<ncclComm_t>(
        new World(id.internal, size, rank, Seconds(60)));
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return resultOf([&] { delete &getWorld(comm); });
}

// Calls are synchronous, so none is ever left in flight.

ncclResult_t ncclCommAbort(ncclComm_t) { return ncclSuccess; }

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t *error) {
  return *error = ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t) { return "staged collective"; }
const char *ncclGetLastError(ncclComm_t) { return lastError.c_str(); }

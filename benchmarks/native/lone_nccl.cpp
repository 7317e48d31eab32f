//===- lone_nccl.cpp - NCCL for a rank that runs alone --------------------===//
//
// With this libnccl.so.2, the first rank of a program for several GPUs runs
// without the others; see gpu/alone.py. As in PyTorch's fake process group, a
// rank receives its own data in place of everyone else's.
//
// Writing nothing would be cheaper, but the program would then compute on NaNs,
// and a GPU runs matmuls of such uniform data at a higher clock.
//
//===----------------------------------------------------------------------===//

#include <nccl.h>

#include <cstddef>
#include <vector>

namespace {

struct Message {
  void *data;
  size_t bytes;
  cudaStream_t stream;
};

size_t numRanks = 0;
decltype(&cudaMemcpyAsync) copyAsync = nullptr;
thread_local std::vector<Message> sent, awaited;

size_t countBytes(size_t count, ncclDataType_t type) {
  switch (type) {
  case ncclFloat64:
  case ncclInt64:
  case ncclUint64:
    return 8 * count;
  case ncclFloat32:
  case ncclInt32:
  case ncclUint32:
    return 4 * count;
  case ncclFloat16:
  case ncclBfloat16:
    return 2 * count;
  default:
    return count;
  }
}

ncclResult_t copy(const void *from, void *to, size_t bytes,
                  cudaStream_t stream) {
  if (from == to || bytes == 0)
    return ncclSuccess;
  return copyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream)
             ? ncclUnhandledCudaError
             : ncclSuccess;
}

} // namespace

#pragma GCC visibility push(default)
extern "C" {

/// This must come before any collective. The caller passes CUDA's function,
/// which may be the test double's.
void loneNcclSetUp(size_t ranks, decltype(&cudaMemcpyAsync) memcpyAsync) {
  numRanks = ranks;
  copyAsync = memcpyAsync;
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t, ncclComm_t,
                           cudaStream_t stream) {
  return copy(sendbuff, recvbuff, countBytes(count, datatype), stream);
}

ncclResult_t ncclReduceScatter(const void *sendbuff, void *recvbuff,
                               size_t recvcount, ncclDataType_t datatype,
                               ncclRedOp_t, ncclComm_t, cudaStream_t stream) {
  return copy(sendbuff, recvbuff, countBytes(recvcount, datatype), stream);
}

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff,
                           size_t sendcount, ncclDataType_t datatype,
                           ncclComm_t, cudaStream_t stream) {
  size_t bytes = countBytes(sendcount, datatype);
  ncclResult_t status = ncclSuccess;
  for (size_t rank = 0; rank < numRanks && status == ncclSuccess; ++rank)
    status = copy(sendbuff, static_cast<std::byte *>(recvbuff) + rank * bytes,
                  bytes, stream);
  return status;
}

ncclResult_t ncclAlltoAll(const void *sendbuff, void *recvbuff, size_t count,
                          ncclDataType_t datatype, ncclComm_t,
                          cudaStream_t stream) {
  return copy(sendbuff, recvbuff, countBytes(numRanks * count, datatype),
              stream);
}

ncclResult_t ncclSend(const void *sendbuff, size_t count,
                      ncclDataType_t datatype, int, ncclComm_t,
                      cudaStream_t stream) {
  sent.push_back(
      {const_cast<void *>(sendbuff), countBytes(count, datatype), stream});
  return ncclSuccess;
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype,
                      int, ncclComm_t, cudaStream_t stream) {
  awaited.push_back({recvbuff, countBytes(count, datatype), stream});
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() { return ncclSuccess; }

/// Each receive gets what the send at the same position of the group has.
ncclResult_t ncclGroupEnd() {
  ncclResult_t status = ncclSuccess;
  for (size_t i = 0; i < awaited.size() && status == ncclSuccess; ++i)
    status = i < sent.size() && sent[i].bytes >= awaited[i].bytes
                 ? copy(sent[i].data, awaited[i].data, awaited[i].bytes,
                        awaited[i].stream)
                 : ncclInvalidUsage;
  sent.clear();
  awaited.clear();
  return status;
}

ncclResult_t ncclGetVersion(int *version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *) { return ncclSuccess; }

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int, ncclUniqueId, int) {
  // Any address will do that is not null.
  *comm = reinterpret_cast<ncclComm_t>(&numRanks);
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t *asyncError) {
  *asyncError = ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommRevoke(ncclComm_t, int) { return ncclSuccess; }
ncclResult_t ncclCommAbort(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t) { return ncclSuccess; }

const char *ncclGetErrorString(ncclResult_t result) {
  return result == ncclInvalidUsage
             ? "a rank that runs alone cannot receive more than it sends"
             : "a copy that stands for a collective failed";
}

const char *ncclGetLastError(ncclComm_t) { return ""; }

} // extern "C"
#pragma GCC visibility pop

//===- Gpu.cpp - Running a GPU program on tensors of the host -------------===//

#include "Gpu.h"

#include "dtensor/Runtime/Transports.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/WithColor.h"

#include <cuda_runtime_api.h>

using namespace llvm;

static Error getLastError() {
  return createStringError(Twine(dtensorLastError()));
}

template <typename Function, typename... Arguments>
static Error call(const char *name, Arguments... arguments) {
  void *function = nullptr, *describe = nullptr;
  if (dtensorFindCudaFunction(name, &function) ||
      dtensorFindCudaFunction("cudaGetErrorString", &describe))
    return getLastError();
  if (cudaError_t status = reinterpret_cast<Function *>(function)(arguments...))
    return createStringError(
        Twine(name) + " failed: " +
        reinterpret_cast<decltype(&cudaGetErrorString)>(describe)(status));
  return Error::success();
}

#define RETURN_IF_FAILS(name, ...)                                             \
  if (Error error = call<decltype(name)>(#name, __VA_ARGS__))                  \
  return error

Error mlir::dtensor::selectGpu(int64_t rank, int64_t numRanks) {
  int count = 0;
  RETURN_IF_FAILS(cudaGetDeviceCount, &count);
  if (count < numRanks)
    return createStringError(formatv(
        "the mesh has {0} ranks, but there are {1} GPUs", numRanks, count));
  RETURN_IF_FAILS(cudaSetDevice, rank);
  return Error::success();
}

void mlir::dtensor::noteTransports(const DTensorInstance *instance) {
  DTensorTransport transport;
  for (int64_t group = 0;
       dtensorInstanceGetTransport(instance, group, &transport) == 0; ++group)
    if (*transport.reason)
      WithColor::note() << "group " << group
                        << " uses NCCL and not peer memory: "
                        << transport.reason << '\n';
}

// Device memory is not freed here, since the rank's process exits afterwards.
Error mlir::dtensor::runOnGpu(DTensorInstance *instance,
                              ArrayRef<MutableArrayRef<std::byte>> buffers) {
  std::vector<void *> copies(buffers.size());
  for (auto [buffer, copy] : zip_equal(buffers, copies)) {
    RETURN_IF_FAILS(cudaMalloc, &copy, buffer.size());
    RETURN_IF_FAILS(cudaMemcpyAsync, copy, buffer.data(), buffer.size(),
                    cudaMemcpyHostToDevice, nullptr);
  }
  if (dtensorInstanceRun(instance, copies.data(), std::ssize(copies)))
    return getLastError();
  for (auto [buffer, copy] : zip_equal(buffers, copies))
    RETURN_IF_FAILS(cudaMemcpyAsync, buffer.data(), copy, buffer.size(),
                    cudaMemcpyDeviceToHost, nullptr);
  RETURN_IF_FAILS(cudaStreamSynchronize, nullptr);
  return Error::success();
}

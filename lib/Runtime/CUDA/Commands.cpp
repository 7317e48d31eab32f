//===- Commands.cpp - A run's calls into CUDA, as data --------------------===//

#include "CUDA/Commands.h"

#include "CUDA/Cuda.h"

using namespace dtensor::runtime;

cudaKernelNodeParams KernelLaunch::describe(Words arguments) const {
  static thread_local std::vector<void *> addresses;
  addresses.clear();
  for (const uint64_t &word : arguments)
    addresses.push_back(const_cast<uint64_t *>(&word));
  return {kernel,           dim3(blocks),
          dim3(threads),    /*sharedMemBytes=*/0,
          addresses.data(), /*extra=*/nullptr};
}

void KernelLaunch::issue(Words arguments, cudaStream_t stream,
                         bool mayOverlap) const {
  if (blocks <= 0)
    return;
  cudaKernelNodeParams launch = describe(arguments);
  cudaLaunchAttribute overlap = {};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{launch.gridDim,
                            launch.blockDim,
                            launch.sharedMemBytes,
                            stream,
                            &overlap,
                            /*numAttrs=*/waits && mayOverlap ? 1U : 0U};
  cuda::cudaLaunchKernelExC(&config, launch.func, launch.kernelParams);
}

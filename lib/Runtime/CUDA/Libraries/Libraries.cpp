//===- Libraries.cpp - One device's kernels, handles and plans ------------===//

#include "CUDA/Libraries/Libraries.h"

#include <bit>
#include <cstdio>
#include <cstdlib>

/// The fat binary of Kernels.cu, from bin2c.
extern "C" const unsigned long long dtensorOwnKernels[];

using namespace dtensor::runtime;

int64_t dtensor::runtime::roundUpCoarsely(int64_t size, int64_t steps) {
  auto octave = static_cast<int64_t>(std::bit_floor<uint64_t>(size));
  int64_t step = std::max<int64_t>(octave / steps, 1);
  return ceilDiv(size, step) * step;
}

static int getAttribute(cudaDeviceAttr attribute, int ordinal) {
  int value = 0;
  cuda::cudaDeviceGetAttribute(&value, attribute, ordinal);
  return value;
}

Libraries::Libraries(int ordinal)
    : ordinal(ordinal),
      capability(10 * getAttribute(cudaDevAttrComputeCapabilityMajor, ordinal) +
                 getAttribute(cudaDevAttrComputeCapabilityMinor, ordinal)),
      multiprocessors(getAttribute(cudaDevAttrMultiProcessorCount, ordinal)) {
  const char *setting = std::getenv("DTENSOR_CUDA_OVERLAP");
  overlaps = capability >= overlapCapability &&
             !(setting && std::string_view(setting) == "0");
}

void *Libraries::getKernel(Kernel kernel) {
  static constexpr const char *names[] = {
#define KERNEL(enumerator, name, ...) "dtensor_" #name,
#include "CUDA/Kernels/Kernels.def"
  };
  auto index = static_cast<size_t>(kernel);
  if (!library)
    library =
        cuda::make<cuda::Library>(cuda::cudaLibraryLoadData, dtensorOwnKernels,
                                  nullptr, nullptr, 0, nullptr, nullptr, 0);
  if (!ownKernels[index])
    cuda::cudaLibraryGetKernel(&ownKernels[index], library.get(), names[index]);
  return ownKernels[index];
}

cublasLtHandle_t Libraries::getBlas() {
  if (!blas)
    blas = cuda::make<cuda::Blas>(cuda::cublasLtCreate);
  return blas.get();
}

const cudnn::Api &Libraries::getCudnn() {
  static const cudnn::Api *api = reinterpret_cast<decltype(&dtensorGetCudnn)>(
      cuda::require("dtensorGetCudnn"))();
  return *api;
}

cudnn::Context *Libraries::getCudnnContext() {
  if (!cudnnContext)
    cudnnContext = getCudnn().createContext(
        capability, cuda::getLibrary("cudnn"), cuda::getLibrary("cuda"));
  if (!cudnnContext)
    fail("cuDNN does not start: ", getCudnn().getError());
  return cudnnContext;
}

cudnn::Plan *Libraries::getPlan(const cudnn::Convolution &problem) {
  return convolutions.getOrMake(problem, [&] {
    cuda::DeviceScope scope(ordinal);
    cudnn::Plan *plan = getCudnn().planConvolution(getCudnnContext(), problem);
    if (!plan)
      fail("cuDNN has no deterministic kernel for this convolution (",
           getCudnn().getError(),
           "); DTENSOR_MLIR_DISABLE=cudnn-convolutions, or that name in "
           "--disable, compiles it as a matmul");
    return plan;
  });
}

cudnn::Plan *Libraries::getPlan(const cudnn::Problem &problem) {
  return plans.getOrMake(problem, [&] {
    const cudnn::Api &api = getCudnn();
    cuda::DeviceScope scope(ordinal);
    cudnn::Plan *plan = api.plan(getCudnnContext(), problem);
    if (!plan && std::exchange(lastRefusal, api.getError()) != api.getError())
      std::fprintf(stderr,
                   "dtensor-mlir: cuDNN refuses an attention, which takes a "
                   "slower way: %s\n",
                   lastRefusal.c_str());
    return plan;
  });
}

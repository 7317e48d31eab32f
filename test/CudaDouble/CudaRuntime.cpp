//===- CudaRuntime.cpp - CUDA's devices, memory and launches --------------===//

#include "Kernels.h"
#include "Streams.h"

#include <cstring>

using namespace cuda_double;

const char *cudaGetErrorString(cudaError_t status) {
  return status == cudaSuccess ? "no error" : lastRefusal.c_str();
}

/// The double remembers no ordinary error, so this reports only a fault on the
/// device.
cudaError_t cudaGetLastError() {
  CUDA_DOUBLE_SERVE(cudaError_t, { getGlobal<Scheduler>().checkNoFault(); });
}

cudaError_t cudaRuntimeGetVersion(int *version) {
  CUDA_DOUBLE_SERVE(cudaError_t, { *version = CUDART_VERSION; });
}

cudaError_t cudaGetDeviceCount(int *count) {
  CUDA_DOUBLE_SERVE(cudaError_t, { *count = countDevices(); });
}

cudaError_t cudaGetDevice(int *device) {
  CUDA_DOUBLE_SERVE(cudaError_t, { *device = currentDevice; });
}

cudaError_t cudaSetDevice(int device) {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    checkDevice(device);
    currentDevice = device;
  });
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute,
                                   int device) {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    checkDevice(device);
    // Report few multiprocessors, so that kernels loop and split their work
    // even at the small sizes of tests.
    if (attribute == cudaDevAttrMultiProcessorCount)
      return void(*value = 4);
    bool isMajor = attribute == cudaDevAttrComputeCapabilityMajor;
    require(isMajor || attribute == cudaDevAttrComputeCapabilityMinor,
            cudaErrorNotSupported, "the double has no attribute ", attribute);
    *value = isMajor ? getCapability() / 10 : getCapability() % 10;
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    checkDevice(device);
    *properties = {};
    std::strcpy(properties->name, "test double, not a GPU");
  });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    *least = 0;
    *greatest = -5;
  });
}

static void *allocate(size_t bytes, Memory::Kind kind) {
  checkSafeDuringCapture();
  return getGlobal<Memory>().allocate(bytes, kind);
}

/// Does not wait for the device, since CUDA only says that it may: work that
/// still needs the memory will fault.
static void release(void *data, Memory::Kind kind) {
  checkSafeDuringCapture();
  getGlobal<Memory>().remove(data, kind);
}

cudaError_t cudaMalloc(void **data, size_t bytes) {
  CUDA_DOUBLE_SERVE(cudaError_t,
                    { *data = allocate(bytes, Memory::Kind::Device); });
}

cudaError_t cudaFree(void *data) {
  CUDA_DOUBLE_SERVE(cudaError_t, { release(data, Memory::Kind::Device); });
}

cudaError_t cudaHostAlloc(void **data, size_t bytes, unsigned) {
  CUDA_DOUBLE_SERVE(cudaError_t,
                    { *data = allocate(bytes, Memory::Kind::Pinned); });
}

cudaError_t cudaFreeHost(void *data) {
  CUDA_DOUBLE_SERVE(cudaError_t, { release(data, Memory::Kind::Pinned); });
}

cudaError_t cudaHostGetDevicePointer(void **mapped, void *data, unsigned) {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    getGlobal<Memory>().find({data, 1}, "cudaHostGetDevicePointer");
    *mapped = data;
  });
}

cudaError_t cudaHostRegister(void *data, size_t bytes, unsigned) {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    checkSafeDuringCapture();
    getGlobal<Memory>().add({data, bytes}, Memory::Kind::Registered);
  });
}

cudaError_t cudaHostUnregister(void *data) {
  CUDA_DOUBLE_SERVE(cudaError_t, { release(data, Memory::Kind::Registered); });
}

cudaError_t cudaMemsetAsync(void *data, int value, size_t bytes,
                            cudaStream_t stream) {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    submit(stream, {"cudaMemsetAsync", [=](Footprint &footprint) {
                      footprint.add({data, bytes}, true, "cudaMemsetAsync");
                      std::memset(data, value, bytes);
                      return nullptr;
                    }});
  });
}

/// Treats all host memory as pinned, so the copy is always asynchronous. That
/// is the case that demands the most synchronization from the caller.
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes,
                            cudaMemcpyKind kind, cudaStream_t stream) {
  auto copy = [=](Footprint &footprint) {
    if (kind != cudaMemcpyHostToDevice)
      footprint.add({from, bytes}, false, "cudaMemcpyAsync");
    if (kind != cudaMemcpyDeviceToHost)
      footprint.add({to, bytes}, true, "cudaMemcpyAsync");
    if (bytes > 0) // An empty buffer may be null.
      std::memcpy(to, from, bytes);
    return nullptr;
  };
  CUDA_DOUBLE_SERVE(cudaError_t, {
    require(kind >= cudaMemcpyHostToDevice && kind <= cudaMemcpyDeviceToDevice,
            cudaErrorNotSupported, "the double needs a copy's direction");
    require(!Range(to, bytes).overlaps({from, bytes}), cudaErrorInvalidValue,
            "a copy's source and target overlap");
    submit(stream, {"cudaMemcpyAsync", copy});
  });
}

cudaError_t cudaLibraryLoadData(cudaLibrary_t *library, const void *code,
                                cudaJitOption *, void **, unsigned,
                                cudaLibraryOption *, void **, unsigned) {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    checkSafeDuringCapture();
    *library = reinterpret_cast<cudaLibrary_t>(
        getHandles<Library>().create(static_cast<const char *>(code)));
  });
}

cudaError_t cudaLibraryUnload(cudaLibrary_t library) {
  CUDA_DOUBLE_SERVE(cudaError_t, { getHandles<Library>().destroy(library); });
}

namespace {
/// A cudaKernel_t. It becomes invalid when its library is unloaded.
struct KernelHandle {
  std::shared_ptr<Kernel> get() const {
    std::shared_ptr<Kernel> locked = kernel.lock();
    require(!!locked, cudaErrorInvalidResourceHandle,
            "a kernel's library has been unloaded");
    return locked;
  }
  std::weak_ptr<Kernel> kernel;
};
} // namespace

cudaError_t cudaLibraryGetKernel(cudaKernel_t *kernel, cudaLibrary_t library,
                                 const char *name) {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    *kernel = reinterpret_cast<cudaKernel_t>(getHandles<KernelHandle>().create(
        KernelHandle{getHandles<Library>().get(library)->getKernel(name)}));
  });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes,
                                  const void *function) {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    *attributes = {};
    auto kernel = getHandles<KernelHandle>().get(function)->get();
    attributes->maxThreadsPerBlock = kernel->maxThreads;
    attributes->ptxVersion = kernel->getPtxVersion();
  });
}

static void checkLimits(const Kernel &kernel, dim3 grid, dim3 block,
                        size_t sharedBytes) {
  auto fits = [](dim3 shape, dim3 limit) {
    return shape.x - 1 < limit.x && shape.y - 1 < limit.y &&
           shape.z - 1 < limit.z;
  };
  require(fits(grid, {INT32_MAX, 65535, 65535}), cudaErrorInvalidConfiguration,
          kernel.name, " cannot have a grid of ", grid.x, " x ", grid.y, " x ",
          grid.z);
  require(fits(block, {1024, 1024, 64}) &&
              block.x * block.y * block.z <= kernel.maxThreads,
          cudaErrorInvalidConfiguration, kernel.name, " cannot have blocks of ",
          block.x, " x ", block.y, " x ", block.z, "; it takes at most ",
          kernel.maxThreads, " threads");
  require(sharedBytes == 0, cudaErrorNotSupported,
          "the double has no dynamic shared memory");
}

/// Checks a launch and copies its arguments.
static Work prepareLaunch(const void *function, dim3 grid, dim3 block,
                          void **arguments, size_t sharedBytes,
                          bool startsEarly) {
  KernelHandle handle = *getHandles<KernelHandle>().get(function);
  std::shared_ptr<Kernel> kernel = handle.get();
  checkLimits(*kernel, grid, block, sharedBytes);
  std::vector<uint64_t> values;
  for (size_t bytes : kernel->parameterBytes) {
    size_t at = values.size();
    values.resize(at + countWords(bytes));
    std::memcpy(&values[at], *arguments++, bytes);
  }
  kernel->compile();
  auto run = [=, device = currentDevice](Footprint &footprint) {
    if (startsEarly)
      footprint.beforeWait = std::make_unique<Footprint>();
    return startGrid({handle.get(), grid, block, values, device}, footprint);
  };
  return {.name = kernel->name,
          .start = run,
          .isKernel = true,
          .overlap = startsEarly ? Work::Overlap::StartsEarly
                                 : Work::Overlap::LetsNextStart};
}

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block,
                             void **arguments, size_t sharedBytes,
                             cudaStream_t stream) {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    submit(stream, prepareLaunch(function, grid, block, arguments, sharedBytes,
                                 /*startsEarly=*/false));
  });
}

/// Counts as a call of cudaLaunchKernel, so that tests have one count of
/// launches.
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config,
                                const void *function, void **arguments) {
  return static_cast<cudaError_t>(serve("cudaLaunchKernel", [&] {
    bool startsEarly = false;
    for (const cudaLaunchAttribute &each :
         std::span(config->attrs, config->numAttrs)) {
      require(each.id == cudaLaunchAttributeProgrammaticStreamSerialization &&
                  getCapability() >= 90,
              cudaErrorNotSupported, "this chip has no launch attribute ",
              each.id);
      startsEarly = each.val.programmaticStreamSerializationAllowed != 0;
    }
    count("earlyLaunches", startsEarly);
    submit(config->stream,
           prepareLaunch(function, config->gridDim, config->blockDim, arguments,
                         config->dynamicSmemBytes, startsEarly));
  }));
}

cudaError_t
cudaGraphExecKernelNodeSetParams(cudaGraphExec_t executable,
                                 cudaGraphNode_t node,
                                 const cudaKernelNodeParams *launch) {
  CUDA_DOUBLE_SERVE(cudaError_t, {
    require(!launch->extra, cudaErrorNotSupported,
            "the double takes arguments only in kernelParams");
    Work &work = getKernelWork(executable, node);
    work = prepareLaunch(launch->func, launch->gridDim, launch->blockDim,
                         launch->kernelParams, launch->sharedMemBytes,
                         work.overlap == Work::Overlap::StartsEarly);
  });
}

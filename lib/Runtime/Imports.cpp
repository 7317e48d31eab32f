//===- Imports.cpp - The functions that programs call ---------------------===//

#include "Imports.h"

#include "Attention.h"
#include "Error.h"
#include "Gemm.h"
#include "HostNccl.h"
#include "Instance.h"

#include <dlfcn.h>

#include <cstdlib>
#include <map>
#include <string_view>

using namespace dtensor::runtime;

static int32_t runGemm(void *, const DTensorGemm *product) {
  return statusOf([&] { gemm(*product); });
}

static int32_t runAttention(void *, const DTensorAttention *call) {
  return statusOf([&] { attention(*call); });
}

static int32_t runFallback(void *runtime, int64_t id,
                           const DTensorBuffer *buffers, int64_t numBuffers) {
  return statusOf([&] {
    static_cast<Instance *>(runtime)->runFallback(id, buffers, numBuffers);
  });
}

/// Does not compile unless `function` has the type that a header gives `name`.
#define DTENSOR_IMPORT(name, function)                                         \
  {#name, reinterpret_cast<void *>(static_cast<decltype(&(name))>(function))}

void *dtensor::runtime::findCpuImport(const std::string &name) {
  static const std::map<std::string_view, void *> functions = {
      DTENSOR_IMPORT(dtensorGemm, runGemm),
      DTENSOR_IMPORT(dtensorAttention, runAttention),
      DTENSOR_IMPORT(dtensorFallback, runFallback),
      DTENSOR_IMPORT(ncclAllReduce, host::allReduce),
      DTENSOR_IMPORT(ncclReduceScatter, host::reduceScatter),
      DTENSOR_IMPORT(ncclAllGather, host::allGather),
      DTENSOR_IMPORT(ncclAlltoAll, host::allToAll),
      DTENSOR_IMPORT(ncclSend, host::send),
      DTENSOR_IMPORT(ncclRecv, host::receive),
      DTENSOR_IMPORT(ncclGroupStart, host::groupStart),
      DTENSOR_IMPORT(ncclGroupEnd, host::groupEnd),
  };
  auto found = functions.find(name);
  return found == functions.end() ? nullptr : found->second;
}

/// Prefers the copy that the process already has, such as PyTorch's. The
/// library stays loaded, since CUDA's cannot be unloaded safely.
static void *openCudaLibrary(const char *file) {
  if (void *library = dlopen(file, RTLD_LAZY | RTLD_NOLOAD))
    return library;
  const char *root = std::getenv("CUDA_ROOT");
  if (!root || !*root)
    root = DTENSOR_CUDA_ROOT;
  for (const std::string &folder :
       {concat(root, "/lib/"), concat(root, "/lib64/"), std::string()})
    if (void *library = dlopen((folder + file).c_str(), RTLD_LAZY))
      return library;
  fail("a GPU program needs ", file, ", which is not under ", root,
       " or on the library path (", dlerror(),
       "); set CUDA_ROOT to a CUDA 13 toolkit");
}

void *dtensor::runtime::findGpuImport(const std::string &name) {
  if (name == "dtensorFallback")
    return findCpuImport(name);
  for (auto [prefix, file] : {std::pair{"cuda", "libcudart.so.13"},
                              std::pair{"cublasLt", "libcublasLt.so.13"},
                              std::pair{"nccl", "libnccl.so.2"}})
    if (name.starts_with(prefix))
      return dlsym(openCudaLibrary(file), name.c_str());
  return nullptr;
}

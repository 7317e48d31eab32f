//===- Cuda.cpp - Calling NVIDIA's libraries ------------------------------===//

#include "CUDA/Cuda.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>

using namespace dtensor::runtime;

static std::string getSetting(const char *name, const char *otherwise = "") {
  const char *value = std::getenv(name);
  return value && *value ? value : otherwise;
}

/// Loads `file` from the folders in $DTENSOR_CUDA_LIBRARY_PATH, or returns null
/// if it is in none. No library is ever closed, since CUDA cannot be unloaded
/// safely.
static void *openChosen(const char *file) {
  std::istringstream chosen(getSetting("DTENSOR_CUDA_LIBRARY_PATH"));
  for (std::string folder; std::getline(chosen, folder, ':');) {
    if (!std::filesystem::is_directory(folder))
      fail("DTENSOR_CUDA_LIBRARY_PATH has '", folder, "', which is no folder");
    std::string path = concat(folder, "/", file);
    if (!std::filesystem::exists(path))
      continue;
    if (void *library = dlopen(path.c_str(), RTLD_LAZY))
      return library;
    fail(dlerror());
  }
  return nullptr;
}

/// Loads a plugin of the runtime's, which is installed in the same folder.
static void *openPlugin(const char *file) {
  if (void *library = openChosen(file))
    return library;
  Dl_info self;
  dladdr(reinterpret_cast<void *>(&openPlugin), &self);
  auto path = std::filesystem::path(self.dli_fname).replace_filename(file);
  void *library = dlopen(path.c_str(), RTLD_LAZY);
  if (!library)
    fail("this GPU program needs ", file, " beside the runtime: ", dlerror());
  return library;
}

/// Prefers the copy that the process already has, such as PyTorch's.
static void *open(const char *file) {
  if (void *library = openChosen(file))
    return library;
  if (void *library = dlopen(file, RTLD_LAZY | RTLD_NOLOAD))
    return library;
  std::string root = getSetting("CUDA_ROOT", DTENSOR_CUDA_ROOT);
  for (const std::string &folder :
       {root + "/lib/", root + "/lib64/", std::string()})
    if (void *library = dlopen((folder + file).c_str(), RTLD_LAZY))
      return library;
  fail("a GPU program needs ", file, ", which is not under ", root,
       " or on the library path (", dlerror(),
       "); set CUDA_ROOT to a CUDA 13 toolkit");
}

template <typename Status>
static int64_t callForVersion(Status (*query)(int *)) {
  int version = 0;
  return query(&version) ? 0 : version;
}

static int64_t callForVersion(size_t (*query)()) {
  return static_cast<int64_t>(query());
}

/// Loads `file`, and fails unless its version is `major`.`minor` or a later
/// minor one. The function `query` returns the version as one number, in which
/// a major version counts `scale`: NCCL 2.28.3 is 22803, for a scale of 10000.
/// None of these queries needs a driver.
template <typename Query>
static void *openVersion(const char *file, const char *query, int64_t scale,
                         int64_t major, int64_t minor) {
  void *library = open(file), *function = dlsym(library, query);
  Dl_info info;
  if (!function || !dladdr(function, &info))
    fail(file, " is not NVIDIA's library: it has no ", query);
  int64_t version = callForVersion(reinterpret_cast<Query *>(function));
  int64_t hasMajor = version / scale, hasMinor = version % scale * 100 / scale;
  if (hasMajor != major || hasMinor < minor)
    fail(info.dli_fname, " has version ", hasMajor, ".", hasMinor,
         ", but GPU programs need ", major, ".", minor, " or a later ", major,
         ".x; DTENSOR_CUDA_LIBRARY_PATH names the folder of another");
  return library;
}

#define DTENSOR_ONCE(...)                                                      \
  [] {                                                                         \
    static void *library = __VA_ARGS__;                                        \
    return library;                                                            \
  }()
#define DTENSOR_OPEN(file, query, ...)                                         \
  DTENSOR_ONCE(openVersion<decltype(::query)>(file, #query, __VA_ARGS__))

void *cuda::getLibrary(std::string_view prefix) {
  if (prefix.starts_with("cuda"))
    return DTENSOR_OPEN("libcudart.so.13", cudaRuntimeGetVersion, 1000, 13, 0);
  if (prefix.starts_with("cublasLt"))
    return DTENSOR_OPEN("libcublasLt.so.13", cublasLtGetVersion, 10000, 13, 0);
  if (prefix.starts_with("nccl")) // 2.28 added ncclAlltoAll.
    return DTENSOR_OPEN("libnccl.so.2", ncclGetVersion, 10000, 2, 28);
  if (prefix.starts_with("cudnn")) // 9.19 is the oldest that has been checked.
    return DTENSOR_ONCE(openVersion<size_t()>("libcudnn.so.9",
                                              "cudnnGetVersion", 10000, 9, 19));
  if (prefix.starts_with("dtensorGetCudnn"))
    return DTENSOR_ONCE(openPlugin("libDTensorCudnn.so"));
  if (prefix.starts_with("dtensorCub"))
    return DTENSOR_ONCE(openPlugin("libDTensorCub.so"));
  if (prefix.starts_with("dtensorCutlass"))
    return DTENSOR_ONCE(openPlugin("libDTensorCutlass.so"));
  return nullptr;
}

void *cuda::find(const std::string &name) {
  void *library = getLibrary(name);
  return library ? dlsym(library, name.c_str()) : nullptr;
}

void *cuda::require(const std::string &name) {
  void *function = find(name);
  if (!function)
    fail("the CUDA libraries have no function '", name, "'");
  return function;
}

std::string cuda::describe(std::string_view function, int64_t status) {
  if (function.starts_with("cublasLt"))
    return cublasLtGetStatusString.unchecked(
        static_cast<cublasStatus_t>(status));
  if (function.starts_with("nccl")) {
    std::string detail = ncclGetLastError.unchecked(nullptr);
    return ncclGetErrorString.unchecked(static_cast<ncclResult_t>(status)) +
           (detail.empty() ? "" : ": " + detail);
  }
  // Clear CUDA's last error, or PyTorch would report it after its own next
  // launch.
  cudaGetLastError.unchecked();
  return cudaGetErrorString.unchecked(static_cast<cudaError_t>(status));
}

int cuda::getCurrentDevice() {
  int ordinal = 0;
  cudaGetDevice(&ordinal);
  return ordinal;
}

cuda::DeviceScope::DeviceScope(int ordinal)
    : ordinal(ordinal), previous(getCurrentDevice()) {
  // Set the device even if it is current already, because a new thread has no
  // CUDA context until then.
  cudaSetDevice(ordinal);
}

cuda::DeviceScope::~DeviceScope() {
  if (previous != ordinal)
    cudaSetDevice.unchecked(previous);
}

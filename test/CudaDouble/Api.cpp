//===- Api.cpp - What all of the double's functions share -----------------===//

#include "Api.h"

#include <algorithm>
#include <cstdlib>
#include <map>

using namespace cuda_double;

using Counts = std::map<std::string, int64_t, std::less<>>;

int64_t cuda_double::getSetting(const char *name, int64_t otherwise) {
  const char *text = std::getenv(name);
  return text && *text ? std::stoll(text) : otherwise;
}

/// Read when the library is loaded.
static const int capability = getSetting("CUDA_DOUBLE_CHIP", 90);
int cuda_double::getCapability() { return capability; }

int cuda_double::countDevices() { return getSetting("CUDA_DOUBLE_DEVICES", 8); }

void cuda_double::checkDevice(int device) {
  require(device >= 0 && device < countDevices(), cudaErrorInvalidDevice,
          "there is no device ", device);
}

std::mt19937_64 &cuda_double::getRandom() {
  static std::mt19937_64 random(getSetting("CUDA_DOUBLE_SEED", 0));
  return random;
}

void cuda_double::count(const char *name, int64_t amount) {
  getGlobal<Counts>()[name] += amount;
}

int cuda_double::serve(const char *name, const std::function<void()> &body) {
  std::lock_guard lock(getGlobal<std::mutex>());
  int64_t count = ++getGlobal<Counts>()[name];
  // For mutation tests: "cudaStreamWaitEvent:2" drops the second such call.
  static const char *dropped = std::getenv("CUDA_DOUBLE_DROP");
  if (dropped && dropped == concat(name, ":", count))
    return 0;
  // For timing the host: launches and updates of graphs are only counted. A
  // captured kernel is the exception, because the caller asks for its node.
  static const bool isIdle = getSetting("CUDA_DOUBLE_IDLE", 0);
  static constexpr std::string_view launches[] = {
      "cudaGraphExecKernelNodeSetParams",
      "cudaGraphLaunch",
      "cudaLaunchKernel",
      "cublasLtMatmul",
      "cudnnBackendExecute",
      "dtensorCubSort",
      "dtensorCutlassMultiply"};
  if (isIdle && std::ranges::count(launches, name) > 0 &&
      !(hasOpenCapture() && name == std::string_view("cudaLaunchKernel")))
    return 0;
  try {
    body();
    return 0;
  } catch (const std::exception &error) {
    lastRefusal = concat("[test double] ", error.what());
    const auto *refusal = dynamic_cast<const Refusal *>(&error);
    return refusal ? refusal->status : 1;
  }
}

int64_t cudaDoubleCountCalls(const char *name) {
  std::lock_guard lock(getGlobal<std::mutex>());
  return getGlobal<Counts>()[name];
}

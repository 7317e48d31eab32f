//===- Api.h - What all of the double's functions share ---------*- C++ -*-===//
//
// The double is a library that stands in for CUDA, cuBLASLt, cuDNN and NCCL, so
// that GPU programs can be tested on a CPU. It enforces the rules in their
// manuals, and its error strings say which rule was broken. One lock guards all
// of its state.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_TEST_CUDADOUBLE_API_H
#define DTENSOR_TEST_CUDADOUBLE_API_H

#include "Support/Error.h"

#include <cuda_runtime_api.h>

#include <functional>
#include <mutex>
#include <random>

namespace cuda_double {

using dtensor::runtime::concat;

/// Thrown when a call breaks a rule. `status` is the error code to return, in
/// the enum of the library whose function is running.
struct Refusal : std::runtime_error {
  Refusal(int status, const std::string &message)
      : std::runtime_error(message), status(status) {}
  int status;
};

template <typename... Parts>
[[noreturn]] void refuse(int status, const Parts &...parts) {
  throw Refusal(status, concat(parts...));
}

template <typename... Parts>
void require(bool holds, int status, const Parts &...parts) {
  if (!holds)
    refuse(status, parts...);
}

/// Never destroyed, since a client's threads may call until the process ends.
template <typename T>
T &getGlobal() {
  static T &value = *new T;
  return value;
}

/// The integer in the environment variable `name`.
int64_t getSetting(const char *name, int64_t otherwise);
/// Returns the compute capability that the double reports, such as 90 for
/// sm_90.
int getCapability();
int countDevices();
void checkDevice(int device);
/// Seeded by CUDA_DOUBLE_SEED.
std::mt19937_64 &getRandom();

inline thread_local int currentDevice = 0;
/// Why this thread's last call was refused.
inline thread_local std::string lastRefusal;

/// Whether any stream is being captured. Needs the lock.
bool hasOpenCapture();

/// Adds to what cudaDoubleCountCalls gives for `name`. Needs the lock.
void count(const char *name, int64_t amount);

/// Runs the body of the function `name` under the lock, and gives its status.
int serve(const char *name, const std::function<void()> &body);

} // namespace cuda_double

/// The whole body of an exported function, which returns a `Status`.
#define CUDA_DOUBLE_SERVE(Status, ...)                                         \
  return static_cast<Status>(cuda_double::serve(__func__, [&] __VA_ARGS__))

/// How often the function `name` has been called.
extern "C" int64_t cudaDoubleCountCalls(const char *name);

/// While `delays` is nonzero, cudaEventQuery says that no event is ready, as on
/// a device that is far behind its host.
extern "C" int cudaDoubleDelayQueries(int delays);

#endif // DTENSOR_TEST_CUDADOUBLE_API_H

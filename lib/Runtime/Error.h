//===- Error.h - How the runtime fails --------------------------*- C++ -*-===//
//
// Failures are exceptions inside the runtime. They stop at each function that
// C or a compiled program calls, and become a status and a message.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_LIB_RUNTIME_ERROR_H
#define DTENSOR_LIB_RUNTIME_ERROR_H

#include <cerrno>
#include <sstream>
#include <stdexcept>
#include <string>
#include <system_error>

namespace dtensor::runtime {

template <typename... Parts>
std::string concat(const Parts &...parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <typename... Parts>
[[noreturn]] void fail(const Parts &...parts) {
  throw std::runtime_error(concat(parts...));
}

inline std::string describeErrno(int code = errno) {
  return std::generic_category().message(code);
}

/// The message of this thread's last failure.
inline thread_local std::string lastError;

/// Returns 0, or sets `lastError` and returns 1 if `body` fails.
template <typename Body>
int statusOf(Body body) noexcept {
  try {
    body();
    return 0;
  } catch (const std::exception &error) {
    lastError = error.what();
    return 1;
  }
}

} // namespace dtensor::runtime

#endif // DTENSOR_LIB_RUNTIME_ERROR_H

//===- ReadGuard.h - An error for whatever breaks MLIR's reader -*- C++ -*-===//
//
// Upstream's readers trust parts of their input: `array<index: 0>` crashes one,
// and a wrong count has it fill the host's memory. A process cannot safely go
// on after that, so this is for tools, not libraries. The fuzzer reads with no
// guard, and so still sees a crash in our own parsers and verifiers.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_TOOLS_COMMON_READGUARD_H
#define DTENSOR_TOOLS_COMMON_READGUARD_H

#include "llvm/ADT/StringRef.h"

#include <cstdint>

namespace mlir::dtensor {

/// Far more than reading a valid graph of that many bytes takes.
struct ReadBudget {
  static ReadBudget forText(uint64_t fileBytes);
  static ReadBudget forBytecode(uint64_t fileBytes);

  /// Of CPU time, so that a busy host refuses nothing.
  double seconds;
  uint64_t bytes;
};

/// While it lives, a crash or going over `budget` ends the process with an
/// error that names `path`, and the status 1. There may be one at a time.
class ReadGuard {
public:
  ReadGuard(llvm::StringRef tool, llvm::StringRef path, ReadBudget budget);
  ReadGuard(const ReadGuard &) = delete;
  ReadGuard &operator=(const ReadGuard &) = delete;
  ~ReadGuard();
};

} // namespace mlir::dtensor

#endif // DTENSOR_TOOLS_COMMON_READGUARD_H

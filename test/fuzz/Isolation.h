//===- Isolation.h - Running cases that may crash ---------------*- C++ -*-===//
//
// A forked child runs many cases. When it dies, the parent saves the case and
// forks another child for the rest.
//
//===----------------------------------------------------------------------===//

#ifndef DTENSOR_TEST_FUZZ_ISOLATION_H
#define DTENSOR_TEST_FUZZ_ISOLATION_H

#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/ADT/Twine.h"

namespace fuzz {

enum class Outcome : uint8_t { Invalid, Refused, Accepted };

struct Campaign {
  uint64_t firstCase = 0, numCases = 0;
  /// Where each finding's input and log go.
  std::string folder;
  unsigned maxFindings = 0;
};

/// Prints each finding and a tally. True if nothing of ours failed.
bool runIsolated(const Campaign &campaign,
                 llvm::function_ref<Outcome(uint64_t)> runCase);

// The running case calls these.

/// What to save if the case fails from here on.
void recordInput(llvm::StringRef bytes);
/// While this is set, a crash with none of our frames in it is upstream's.
void setIsReading(bool isReading);
[[noreturn]] void reportFinding(const llvm::Twine &what);

} // namespace fuzz

#endif // DTENSOR_TEST_FUZZ_ISOLATION_H
